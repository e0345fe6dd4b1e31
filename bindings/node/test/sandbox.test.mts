import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, mkdirSync, readdirSync } from 'node:fs'
import { test } from 'node:test'
import { setTimeout } from 'node:timers/promises'
import { Sandbox, SandboxError, SettingsError } from '../dist/index.js'
import { home } from './scene.mts'

const WRITABLE = { filesystem: { allowWrite: ['.'] } }

test('a result has the status, the output and the refusals', async () => {
  const box = await Sandbox.create(WRITABLE)
  const result = await box.run('cat; echo $A >&2; touch in ../out 2>&-', { input: 'x'.repeat(3e6), env: { A: 'b' } })
  assert.deepEqual([result.exitCode, result.stdout.length, result.stderr, existsSync('in')], [1, 3e6, 'b\n', true])
  assert.deepEqual(result.violations.map(one => one.target), [`${home}/out`])
  assert.equal((await box.run('echo ${HOME-none} $N', { env: { HOME: undefined, N: 1 }, timeoutMs: 0 })).stdout, 'none 1\n')
  assert.equal((await box.run('echo 12345', { maxOutput: 2 })).truncated, true)
  const ends = [await box.run('exit 124', { timeoutMs: 60_000 }), await box.run('sleep 600', { timeoutMs: 100 })]
  assert.deepEqual(ends.map(one => [one.exitCode, one.timedOut]), [[124, false], [124, true]])
  await box.run('mkfifo go done; (cat go; echo chatter; echo alive > done) &')
  assert.equal((await box.run('echo > go; cat done')).stdout, 'alive\n')
  await box[Symbol.asyncDispose]()
})

test('grants, questions and undo', async () => {
  mkdirSync('../other')
  const box = await Sandbox.create({ ...WRITABLE, record: true }, { ask: ({ target }) => (target.endsWith('yes') ? 'once' : 'no') })
  const makes = async (path: string) => (await box.run(['mkdir', path])).exitCode === 0
  assert.deepEqual([await makes('../other/yes'), await makes('../other/a')], [true, false])
  await assert.rejects(box.allow('wrte' as never, '~/other'), /wrte/)
  await box.allow('write', '~/other')
  assert.ok(await makes('../other/a'))
  await box.revoke('write', '~/other')
  assert.ok(!(await makes('../other/b')))
  const { run } = await box.run('echo new > notes')
  assert.match(await box.diff({ run }), /\+new\n$/)
  await box.run('touch later')
  assert.deepEqual((await box.undo()).restored, ['later'])
  await box.run('touch later')
  assert.deepEqual([(await box.undo(run)).restored, existsSync('later')], [['notes'], true])
  await box.close()
  await assert.rejects(box.run('true'), /has ended/)
})

test('an abort ends a command, and a dead sandbox fails what waits', async () => {
  await assert.rejects(Sandbox.create({ filesystem: { allowWrit: [] } }), error => error instanceof SettingsError && /allowWrit/.test(error.message))
  const box = await Sandbox.create()
  await assert.rejects(box.run('sleep 600', { signal: AbortSignal.timeout(100) }), { name: 'TimeoutError' })
  const command = box.spawn('echo ready; sleep 600')
  await once(command.stdout, 'data')
  process.kill(Number(box.name.split('-')[1]), 'SIGKILL')
  for (const call of [() => command.exit, () => box.run('true'), () => box.allow('connect', 'a.test')]) await assert.rejects(call, SandboxError)
})

test('commands leave no descriptor open, whether or not they read their input', { timeout: 60_000 }, async () => {
  const box = await Sandbox.create()
  const count = async () => (await box.run('true'), await setTimeout(200), readdirSync('/dev/fd').length)
  const before = await count()
  const results = await Promise.all(Array.from({ length: 400 }, (_, index) => box.run(['echo', `${index}`], { input: 'x'.repeat(3e5) })))
  results.forEach((result, index) => assert.equal(result.stdout, `${index}\n`))
  await assert.rejects(box.run('true', { timeoutMs: -1 }), SandboxError)
  while ((await count()) > before);
  await box.close()
})

test('200 sandboxes work at once', async () => {
  const boxes: Sandbox[] = []
  while (boxes.length < 200) boxes.push(await Sandbox.create())
  for (const box of boxes) assert.equal((await box.run(['echo', box.name])).stdout, `${box.name}\n`)
  await Promise.all(boxes.map(box => box.close()))
})

test('an open sandbox does not keep its program running', () => {
  const script = `require(${JSON.stringify(`${import.meta.dirname}/..`)}).Sandbox.create().then(box => box.run('sleep 600 & echo done')).then(({ stdout }) => console.log(stdout))`
  assert.equal(execFileSync(process.execPath, ['-e', script], { encoding: 'utf8', timeout: 60_000 }).trim(), 'done')
})
