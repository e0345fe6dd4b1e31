import { once } from 'node:events'
import { mkdirSync, mkdtempSync, realpathSync, rmSync } from 'node:fs'
import { type RequestListener, createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { tmpdir } from 'node:os'
import { after } from 'node:test'

/** A new home folder, whose `work` is the working directory. */
export const home: string = realpathSync(mkdtempSync(`${tmpdir()}/srt-test-`))
mkdirSync(`${home}/work`)
process.chdir(`${home}/work`)
process.env.HOME = home
for (const name of Object.keys(process.env)) if (/proxy|^AWS_/i.test(name)) delete process.env[name]
after(() => rmSync(home, { recursive: true, force: true }))

/** Gives the host and port of a new server on the loopback. */
export async function serve(listener: RequestListener): Promise<string> {
  const server = createServer(listener).listen(0, '127.0.0.1').unref()
  await once(server, 'listening')
  return `localhost:${(server.address() as AddressInfo).port}`
}
