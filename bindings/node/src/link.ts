// The control protocol, and finding the programs that speak it.

import { type Socket, connect } from 'node:net'
import { join, resolve } from 'node:path'
import { createInterface } from 'node:readline'

export const RELEASE = '0.1.0'
const HELLO = { type: 'hello', protocol: 1, release: RELEASE }

/** The sandbox could not start, has ended, or has refused a request. */
export class SandboxError extends Error {
  override name = this.constructor.name
}
/** The settings cannot be enforced. The message names the key. */
export class SettingsError extends SandboxError {}
/** This package and the `srt` that it found are of different releases. */
export class ReleaseError extends SandboxError {}

/** Something that the sandbox refused. */
export interface Violation {
  operation: string
  target: string
  allowed: boolean
  program: string | null
  rule: { key: string; entry?: string | null }
  /** The change of settings that would allow it. */
  fix?: { action: string; key: string; value: string } | null
}

export interface HttpRequest {
  method: string
  scheme: 'http' | 'https'
  origin: string
  target: string
  normalizedTarget: string
  isAmbiguous: boolean
  isWrite: boolean
  serverName: string | null
  headers: [string, string][]
  hasBody: boolean
  body: string | null
  isWhole: boolean
}

export interface Review {
  id: number
  host: string
  port: number
  request: HttpRequest | null
  purpose:
    | { kind: 'filter' }
    | { kind: 'condition'; when: unknown }
    | { kind: 'ask'; about: 'address' | 'tunnel' | 'unlisted' | 'request'; entry: string | null; reason: string | null; yesLasts: 'request' | 'session' | null }
}

export type Message =
  | { type: 'hello'; release: string; label?: string }
  | { type: 'done' | 'started' | 'stopped' | 'settled' }
  | { type: 'error'; kind: string; message: string }
  | { type: 'description'; name: string; socket: string }
  | { type: 'exited'; status: number; timedOut: boolean; run?: number }
  | { type: 'event'; event: Violation }
  | { type: 'question'; id: number; access: string; target: string; program: string | null }
  | ({ type: 'review' } & Review)
  | { type: 'responded'; id: number; status: number; headers: [string, string][] }

export function program(name: 'srt' | 'srt-runtime'): string {
  return resolve(process.env.SRT_RUNTIME_BIN ?? join(__dirname, '../bin'), name)
}

export function checkRelease(release: string): void {
  if (release !== RELEASE) throw new ReleaseError(`this package is release ${RELEASE}, and ${program('srt')} is ${release}`)
}

export function errorOf({ kind, message }: { kind: string; message: string }): SandboxError {
  return new (kind === 'settings' ? SettingsError : SandboxError)(message)
}

/** Node cannot pass a descriptor, so each stream of a command is a connection to the sandbox at `path`. */
export function lend(path: string): [Socket, Promise<number>] {
  const socket = connect({ path, allowHalfOpen: true }).on('error', () => {})
  socket.write(`${JSON.stringify(HELLO)}\n{"type":"lend"}\n`)
  const id = new Promise<number>((resolve, reject) => {
    let heard = ''
    const hear = (chunk: Buffer) => {
      heard += chunk.toString()
      for (const message of heard.split('\n').slice(0, -1).map(line => JSON.parse(line))) {
        if (message.type === 'error') reject(errorOf(message))
        if (message.type !== 'lent') continue
        socket.off('data', hear).pause()
        resolve(message.id)
      }
    }
    const fail = () => reject(new SandboxError('the sandbox has ended'))
    socket.on('data', hear).on('end', fail).on('close', fail)
  })
  return [socket, id]
}

/** One connection to an `srt`. */
export class Link {
  /** Settles with why it has ended. */
  readonly ended: Promise<SandboxError>

  constructor(
    readonly socket: Socket,
    hear: (message: Message) => void,
  ) {
    let cause = new SandboxError('the sandbox has ended')
    this.ended = new Promise(resolve => socket.on('close', () => resolve(cause)))
    socket.on('error', () => {})
    const lines = createInterface({ input: socket }).on('error', () => {})
    lines.on('line', line => {
      try {
        const message = JSON.parse(line) as Message
        if (message.type === 'hello') checkRelease(message.release)
        hear(message)
      } catch (error) {
        if (error instanceof SandboxError) cause = error
        socket.destroy()
      }
    })
  }

  /** Opens the conversation. An `srt --client` speaks first, and needs none. */
  greet(): this {
    this.send(HELLO)
    return this
  }

  send(message: object): void {
    if (this.socket.writable) this.socket.write(JSON.stringify(message) + '\n')
  }
}
