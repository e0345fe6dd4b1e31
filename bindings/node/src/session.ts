// What ties wrapped command lines to this program: their settings files, and the socket that they call.

import { execFileSync, spawnSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { mkdirSync, mkdtempSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { type Server, createServer } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { SandboxRuntimeConfig } from './config.js'
import { Link, type Message, SettingsError, type Violation, checkRelease, program } from './link.js'
import { Reviewer } from './requests.js'

/** Past so many, a line that has not been started yet fails. */
const MAX_VARIANTS = 4096

/** What one command has in place of the session's settings, or beside them. */
interface Variant {
  custom?: Partial<SandboxRuntimeConfig>
  commandId?: string
}

export interface Label {
  variant: string
  /** What its refusals are filed under, and the text that they show. */
  key: string
  text: string
}

export interface Listeners {
  ask?: (host: string, port: number) => Promise<boolean>
  refused(violation: Violation, label: Label): void
}

interface Schema {
  properties: Record<string, Schema>
}

let schema: Schema | undefined

/** The npm package passes over keys that it does not know, and programs keep their own among them. */
function known(section: object, { properties }: Schema): Record<string, unknown> {
  const isKnown = ([key, value]: [string, unknown]) => {
    if (!(key in properties) && value !== undefined) warn(`${key} is not a setting of the sandbox, and does nothing`)
    return key in properties
  }
  return Object.fromEntries(Object.entries(section).filter(isKnown))
}

/** For the npm package a `network` without `allowedDomains` is open. Any key that may be meant to narrow it keeps it shut. */
function isOpen(network: object): boolean {
  const neutral = ['deniedDomains', 'allowLocalBinding', 'allowUnixSockets', 'allowAllUnixSockets', 'allowMachLookup']
  return Object.entries(network).every(([key, value]) => value === undefined || neutral.includes(key))
}

/** A key without a value must not take the place of a rule. */
function defined<Section extends object>(section?: Section): Partial<Section> {
  return Object.fromEntries(Object.entries(section ?? {}).filter(([, value]) => value != null)) as Partial<Section>
}

const warned = new Set<string>()
function warn(text: string): void {
  if (!warned.has(text)) process.emitWarning(text)
  warned.add(text)
}

export class Session {
  readonly lists = new Map<string, string[]>()
  readonly #folder = mkdtempSync(join(tmpdir(), 'srt-node-'))
  // No workload can connect to a socket in a folder of this name.
  readonly #socket = join(this.#folder, '.sandboxes', 'node')
  readonly #variants = new Map<string, Variant>()
  readonly #running = new Map<Link, Label>()
  readonly #server: Server = createServer(socket => {
    const link: Link = new Link(socket.unref(), message => void this.#hear(link, reviewer, message))
    const reviewer = new Reviewer(link, () => this.config.network ?? {})
    void link.ended.then(() => this.#running.delete(link))
  })
  readonly #remove = () => rmSync(this.#folder, { recursive: true, force: true })

  private constructor(
    public config: SandboxRuntimeConfig,
    readonly listeners: Listeners,
  ) {
    process.on('exit', this.#remove)
  }

  static async open(config: SandboxRuntimeConfig, listeners: Listeners): Promise<Session> {
    const session = new Session(config, listeners)
    try {
      checkRelease(execFileSync(program('srt'), ['--version'], { encoding: 'utf8' }).trim().split(' ')[1])
      session.#check(config)
      mkdirSync(join(session.#socket, '..'))
      await once(session.#server.listen(session.#socket).unref(), 'listening')
      return session
    } catch (error) {
      session.close()
      throw error
    }
  }

  #settings({ custom, commandId }: Variant, config = this.config): object {
    schema ??= JSON.parse(execFileSync(program('srt-runtime'), ['schema'], { encoding: 'utf8' })) as Schema
    const { ruleCallbacks, filterRequest, ...network } = { ...config.network, ...defined(custom?.network) }
    const filesystem = { ...config.filesystem, ...defined(custom?.filesystem) }
    void ruleCallbacks
    const allowed = network.allowedDomains ?? (config.network && isOpen(network) ? ['*', 'localhost'] : [])
    network.allowedDomains = [...allowed, ...(this.lists.get(commandId ?? '') ?? [])]
    // Another command must not change this one's settings, nor read a password in them.
    const closed = network.parentProxy ? 'denyRead' : 'denyWrite'
    filesystem[closed] = [...(filesystem[closed] ?? []), { path: this.#folder, literal: true }]
    return {
      // Dependants keep their own switch under this name.
      ...known({ ...config, ...defined(custom), enabled: undefined }, schema),
      network: { ...known(network, schema.properties.network), filterRequest: Boolean(filterRequest) },
      filesystem: known(filesystem, schema.properties.filesystem),
    }
  }

  #write(name: string, settings: object): string {
    const file = join(this.#folder, `${name}.json`)
    writeFileSync(`${file}.new`, JSON.stringify(settings))
    renameSync(`${file}.new`, file)
    return file
  }

  #check(config: SandboxRuntimeConfig): void {
    const file = this.#write('config', this.#settings({}, config))
    const { status, stderr } = spawnSync(program('srt-runtime'), ['check', '--settings', file], { encoding: 'utf8', stdio: ['ignore', 'ignore', 'pipe'] })
    if (status !== 0) throw new SettingsError(stderr.trim().replace(/^srt-runtime: .*?config\.json[\d:]* /m, ''))
  }

  /** The words that go before a command. */
  words(variant: Variant, label: Omit<Label, 'variant'>): string[] {
    const name = createHash('sha256').update(JSON.stringify(variant)).digest('hex').slice(0, 32)
    this.#variants.delete(name)
    this.#variants.set(name, variant)
    const [oldest] = this.#variants.keys()
    if (this.#variants.size > MAX_VARIANTS && ![...this.#running.values()].some(running => running.variant === oldest)) {
      this.#variants.delete(oldest)
      rmSync(join(this.#folder, `${oldest}.json`), { force: true })
    }
    const { ruleCallbacks, filterRequest } = this.config.network ?? {}
    return [
      ...[program('srt'), '--quiet', '--settings', this.#write(name, this.#settings(variant)), '--client', this.#socket],
      ...['--label', JSON.stringify({ variant: name, ...label })],
      ...(this.listeners.ask ? ['--decides', 'hosts'] : []),
      ...(ruleCallbacks || filterRequest ? ['--decides', 'requests'] : []),
    ]
  }

  /** Lines that start from now on go by `config`, and running commands by its network rules. */
  update(config: SandboxRuntimeConfig, commandId?: string): void {
    if (config !== this.config || commandId === undefined) this.#check(config)
    this.config = config
    for (const [name, variant] of this.#variants) {
      if (commandId === undefined || variant.commandId === commandId) this.#write(name, this.#settings(variant))
    }
    this.#running.forEach((label, link) => this.#send(link, label))
  }

  #send(link: Link, label: Label): void {
    link.send({ type: 'update', settings: this.#settings(this.#variants.get(label.variant) ?? {}) })
  }

  async #hear(link: Link, reviewer: Reviewer, message: Message): Promise<void> {
    if (message.type === 'hello') {
      const label = JSON.parse(message.label ?? '{}') as Label
      this.#running.set(link, label)
      // The rules may have changed since it read them.
      this.#send(link, label)
    }
    const label = this.#running.get(link)
    if (message.type === 'event' && label && !message.event.allowed && message.event.operation !== 'answer') this.listeners.refused(message.event, label)
    // The command must not go on under rules that were to be replaced.
    if (message.type === 'error') {
      warn(`a command was ended, since it could not take the new rules: ${message.message}`)
      link.socket.destroy()
    }
    if (message.type === 'question') {
      const [, host, port] = /^\[?(.*?)\]?:(\d+)$/.exec(message.target) ?? []
      const isAllowed = message.access === 'connect' && (await this.listeners.ask?.(host, Number(port)).catch(() => false))
      link.send({ type: 'answer', id: message.id, answer: isAllowed ? 'once' : 'no' })
    }
    await reviewer.hear(message)
  }

  /** Ends the commands that still run. */
  close(): void {
    this.#running.forEach((_, link) => link.socket.destroy())
    this.#server.close(() => {})
    process.off('exit', this.#remove)
    this.#remove()
  }
}
