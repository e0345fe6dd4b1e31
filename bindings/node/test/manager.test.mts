import assert from 'node:assert/strict'
import { exec, execSync, spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, writeFileSync } from 'node:fs'
import { afterEach, test } from 'node:test'
import { promisify } from 'node:util'
import { ZodObject } from 'zod'
import * as ours from '../dist/index.mjs'
import { serve } from './scene.mts'

type Package = typeof ours
const theirs: Package = await import(`${process.env.SRT_TEST_REFERENCE}/dist/index.js`)
const { SandboxManager } = ours
const host = await serve((request, response) => response.end(`hello ${request.headers['x-set'] ?? ''}`.trim()))
const config = (network: object = {}): ours.SandboxRuntimeConfig => ({
  network: { allowedDomains: [], deniedDomains: [], ...network },
  filesystem: { allowWrite: ['.'], denyWrite: ['frozen'], denyRead: ['../secret'] },
})
const curl = (rest = '') => `curl -s --noproxy '' -w ' %{http_code}' ${rest} http://${host}/`

async function run(command: string, from: Package = ours): Promise<string> {
  return (await promisify(exec)(await from.SandboxManager.wrapWithSandbox(`${command} || echo failed`))).stdout.trim()
}

afterEach(() => SandboxManager.reset())

test('it has every export and method of the npm package', () => {
  const missing = (own: object, other: object) => Object.entries(other).filter(([name, value]) => typeof Reflect.get(own, name) !== typeof value)
  assert.deepEqual([...missing(ours, theirs), ...missing(SandboxManager, theirs.SandboxManager)], [])
  const { certPem, keyPem } = ours.generateCa()
  assert.ok(theirs.validateCaPair(certPem, keyPem).ok && ours.validateCaPair(certPem, keyPem).ok)
  assert.equal(ours.certThumbprint(certPem), theirs.certThumbprint(certPem))
  assert.ok(!ours.validateCaPair(certPem, ours.generateCa().keyPem).ok)
})

test('the schemas and the functions for rules agree with those of the npm package', async () => {
  for (const given of [config(), { ...config(), other: 1 }, {}, config({ allowedDomains: ['https://a.test'] }), config({ httpProxyPort: 0 })]) {
    assert.deepEqual(ours.SandboxRuntimeConfigSchema.safeParse(given).data, theirs.SandboxRuntimeConfigSchema.safeParse(given).data)
  }
  assert.ok(ours.FilesystemConfigSchema instanceof ZodObject)
  const rules = { allowRead: ['a.test'], allowWrite: ['a.test/w/*'], askWrite: ['*.test/w/ask'], denyRead: [{ path: 'a.test/no', unless: ['a.test/no/yes'] }] }
  for (const method of ['GET', 'POST']) {
    for (const path of ['/', '/w/x', '/w/x/y', '/w/ask', '/NO.json', '/no/yes/x', '/a%2F..%2Fno']) {
      const [url, answers] = [new URL(`https://a.test${path}`), [] as unknown[]]
      for (const one of [ours, theirs]) {
        const refusal = await one.refusalOfRequest(rules, new Request(url, { method }))
        answers.push([one.verdictOnRequest(one.rulesOnHost(rules, 'a.test', 443), method, url, () => true).action, refusal === undefined])
      }
      assert.deepEqual(answers[0], answers[1], `${method} ${path}`)
    }
  }
})

test('neither an undefined key nor an early update loses a rule', async () => {
  writeFileSync('../secret', 'secret')
  const opening = SandboxManager.initialize(config({ allowedDomains: [host] }))
  SandboxManager.updateConfig(config())
  await opening
  assert.match(await run(curl()), / 403$/)
  for (const [denyRead, expected] of [[undefined, ''], [[], 'secret']]) {
    const line = await SandboxManager.wrapWithSandbox('cat ../secret 2>&- || :', undefined, { filesystem: { denyRead } } as never)
    assert.equal(execSync(line, { encoding: 'utf8' }), expected)
  }
})

test('one program gets the same from both packages', async () => {
  writeFileSync('../secret', 'secret')
  writeFileSync('frozen', '')
  const told: string[][] = []
  for (const one of [ours, theirs]) {
    await one.SandboxManager.initialize(config())
    const status = async () => (await run(curl(), one)).slice(-3)
    const lines = [await run(`echo "it's" > a && cat a`, one), await run('echo x > frozen', one), await run('grep secret ../secret', one), await status()]
    one.SandboxManager.updateConfig(config({ allowedDomains: [host] }))
    told.push([...lines, await status(), JSON.stringify(one.SandboxManager.getNetworkRestrictionConfig())])
    await one.SandboxManager.reset()
  }
  assert.deepEqual(told[0].slice(0, 5), ["it's", 'failed', 'failed', '403', '200'])
  assert.deepEqual(told[0], told[1])
})

test('a wrapped line gets updates, the callback and the store, and ends with the manager', async () => {
  await assert.rejects(SandboxManager.initialize(config({ allowedDomains: ['a b'] })), /allowedDomains/)
  const asked: ours.NetworkHostPattern[] = []
  await SandboxManager.initialize(config(), async question => asked.push(question) < 0)
  assert.equal(execSync(await SandboxManager.wrapWithSandbox('echo sync'), { encoding: 'utf8' }), 'sync\n')
  const command = `curl -s http://a.test:81/ > /dev/null; touch ../out; while read; do ${curl('-o /dev/null')}; done`
  const child = spawn(await SandboxManager.wrapWithSandbox(command), { shell: true })
  const status = async () => (child.stdin.write('\n'), String(await once(child.stdout, 'data')).slice(-3))
  assert.equal(await status(), '403')
  SandboxManager.updateConfig(config({ allowedDomains: [host] }))
  while ((await status()) !== '200');
  assert.deepEqual(asked, [{ host: 'a.test', port: 81 }])
  assert.match(SandboxManager.annotateStderrWithSandboxFailures(command, ''), /a\.test:81[^]*file-write \S+\/out/)
  await SandboxManager.reset()
  await once(child, 'exit')
  assert.ok(!existsSync('../out'))
})

test('killing the shell of a wrapped line ends the command', { timeout: 60_000 }, async () => {
  await SandboxManager.initialize(config())
  const child = spawn(`${await SandboxManager.wrapWithSandbox('echo ready; sleep infinity')}; :`, { shell: true })
  await once(child.stdout, 'data')
  child.kill()
  assert.deepEqual(await once(child, 'close'), [null, 'SIGTERM'])
})

test('a network without allowedDomains is open, as in the npm package', async () => {
  const shut = [{ allowedDomains: [] }, { allowedDomains: null }, { allowed_domains: ['a.test'] }, { allowedDomain: [] }, { enabled: false, allowedDomains: [host] }]
  for (const network of [{}, ...shut]) {
    await SandboxManager.initialize(config({ allowedDomains: undefined, ...network }))
    assert.match(await run(curl()), Object.keys(network).length ? / 403$/ : / 200$/, JSON.stringify(network))
    await SandboxManager.reset()
  }
})

test('callbacks judge each request', async () => {
  const statuses: number[] = []
  const filterRequest: ours.FilterRequestCallback = async request =>
    (await request.text()) === 'secret'
      ? { action: 'deny', status: 418, reason: 'no' }
      : { action: 'allow', setHeaders: [['x-set', 'set']], onResponse: status => statuses.push(status) }
  const ruleCallbacks: ours.RuleCallbacks = { holds: (when, request) => request.method === when, ask: () => 'not now' }
  await SandboxManager.initialize(config({ allowWrite: [host], askWrite: [{ path: host, when: 'PUT' }], allowPlaintextHeaderSet: true, filterRequest, ruleCallbacks }))
  assert.equal(await run(curl('-d plain')), 'hello set 200')
  assert.match(await run(curl('-d secret')), /^no\s+418$/)
  assert.match(await run(curl('-X PUT')), /^not now\s+403$/)
  assert.deepEqual(statuses, [200])
})
