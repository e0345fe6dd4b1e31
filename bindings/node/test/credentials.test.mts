import assert from 'node:assert/strict'
import { spawn } from 'node:child_process'
import { createHmac, hash } from 'node:crypto'
import { once } from 'node:events'
import { createServer } from 'node:http'
import type { Socket } from 'node:net'
import { buffer } from 'node:stream/consumers'
import { test } from 'node:test'
import { Sandbox } from '../dist/index.js'
import { home, serve } from './scene.mts'

const SECRET = 'dummy-secret-key-0123456789'
const mask = (name: string, more: object = {}) => ({ name, mode: 'mask', ...more })

test('the AWS SDK signs with a masked key, and a server that has the real one agrees', async () => {
  const host = await serve(async (request, response) => {
    const [, key, scope, signed, signature] = /Credential=(\w+)\/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)/.exec(request.headers.authorization!)!
    const [path, query = ''] = request.url!.split('?')
    const headers = signed.split(';').map(name => `${name}:${request.headers[name]}\n`)
    const canonical = [request.method, path, query.split('&').sort().join('&'), headers.join(''), signed, hash('sha256', await buffer(request))]
    const text = ['AWS4-HMAC-SHA256', request.headers['x-amz-date'], scope, hash('sha256', canonical.join('\n'))].join('\n')
    const expected = [...scope.split('/'), text].reduce((key: Buffer, part) => createHmac('sha256', key).update(part).digest(), Buffer.from(`AWS4${SECRET}`))
    response.writeHead(key === 'AKIADUMMYDUMMYDUMMY0' && expected.toString('hex') === signature ? 200 : 403).end()
  })
  Object.assign(process.env, { AWS_ACCESS_KEY_ID: 'AKIADUMMYDUMMYDUMMY0', AWS_SECRET_ACCESS_KEY: SECRET })
  const script = `const { S3 } = require(${JSON.stringify(`${import.meta.dirname}/../node_modules/@aws-sdk/client-s3`)})
    new S3({ region: 'us-east-1', endpoint: 'http://${host}', forcePathStyle: true }).putObject({ Bucket: 'b', Key: 'a b/ü', Body: 'text' })
      .catch(error => error).then(result => console.log(result.$metadata.httpStatusCode, process.env.AWS_SECRET_ACCESS_KEY == '${SECRET}'))`
  for (const [injectHosts, expected] of [[[host], '200 false\n'], [[], '403 false\n']]) {
    const envVars = [mask('AWS_ACCESS_KEY_ID'), mask('AWS_SECRET_ACCESS_KEY', { injectHosts })]
    const box = await Sandbox.create({ network: { allowedDomains: [host] }, credentials: { envVars, allowPlaintextInject: true } })
    assert.equal((await box.run([process.execPath], { input: script })).stdout, expected)
    await box.close()
  }
})

test('a masked JSON Web Token can be read, and the host gets the real one', async () => {
  const host = await serve((request, response) => response.end(String(request.headers.authorization === `Bearer ${process.env.TOKEN}`)))
  const part = (value: object) => Buffer.from(JSON.stringify(value)).toString('base64url')
  process.env.TOKEN = [part({ alg: 'HS256' }), part({ sub: 'me', key: SECRET, keys: [SECRET] }), 'c2lnbmF0dXJlc2lnbmF0dXJl'].join('.')
  const envVars = [mask('TOKEN', { decode: 'jwt', maskClaims: ['key', 'keys'] })]
  const box = await Sandbox.create({ network: { allowedDomains: [host] }, credentials: { envVars, allowPlaintextInject: true } })
  const [token, verdict] = (await box.run(`echo $TOKEN; curl -s -H "Authorization: Bearer $TOKEN" http://${host}`)).stdout.split('\n')
  const claims = JSON.parse(Buffer.from(token.split('.')[1], 'base64url').toString())
  assert.deepEqual([claims.sub, claims.key === SECRET, claims.keys, verdict], ['me', false, null, 'true'])
  await box.close()
})

test('mitmProxy gets the connections to its hosts, and no others', async () => {
  const socketPath = `${home}/mitm`
  createServer((request, response) => response.end(`mitm ${request.url}`)).listen(socketPath).unref()
  const direct = await serve((_, response) => response.end('direct'))
  const box = await Sandbox.create({ network: { allowedDomains: ['a.test', direct], mitmProxy: { socketPath, domains: ['a.test'] } } })
  assert.match((await box.run(`curl -s http://a.test/x http://${direct}`)).stdout, /^mitm http:\/\/a\.test(:80)?\/xdirect$/)
  await box.close()
})

test('srt proxy puts each request to its decider', async () => {
  const upstream = await serve((_, response) => response.end('hello'))
  const free = createServer().listen(0, '127.0.0.1')
  await once(free, 'listening')
  const address = `127.0.0.1:${(free.address() as { port: number }).port}`
  await once(free.close(), 'close')
  const proxy = spawn(`${process.env.SRT_RUNTIME_BIN}/srt`, ['proxy', '--listen', address, '--decider-fd', '3'], { stdio: ['ignore', 'ignore', 'inherit', 'pipe'] })
  const decider = proxy.stdio[3] as Socket
  const send = (message: object) => {
    const [json, length] = [Buffer.from(JSON.stringify(message)), Buffer.alloc(4)]
    length.writeUInt32BE(json.length)
    decider.write(Buffer.concat([length, json]))
  }
  await once(decider, 'data')
  send({ t: 'hello', proto: 1, allowedDomains: [upstream], deniedDomains: [] })
  decider.on('data', (frame: Buffer) => {
    const { id, path } = JSON.parse(frame.subarray(4).toString())
    send({ t: 'verdict', id, action: path === '/yes' ? 'allow' : 'deny', ...(path === '/yes' ? {} : { status: 403 }) })
  })
  const curl = spawn('curl', ['-s', '-o/dev/null', '-o/dev/null', '-w', '%{http_code} ', '-x', address, `http://${upstream}/yes`, `http://${upstream}/no`])
  const statuses = String(await buffer(curl.stdout))
  proxy.kill()
  assert.equal(statuses, '200 403 ')
})
