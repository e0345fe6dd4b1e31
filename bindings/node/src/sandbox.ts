// A sandbox as an object, of which a program can have any number.

import { type ChildProcess, execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import { closeSync, openSync } from 'node:fs'
import { type Socket, connect } from 'node:net'
import { homedir } from 'node:os'
import { dirname, resolve } from 'node:path'
import { PassThrough, type Readable, type Writable } from 'node:stream'
import { Link, type Message, SandboxError, type Violation, errorOf, lend, program } from './link.js'

const MAX_VIOLATIONS = 1000
/** A command takes four connections while it starts, and the sandbox bounds those. */
const MAX_STARTING = 32
// Seatbelt confines one command and its children, so on macOS each has a sandbox of its own.
const IS_LASTING = process.platform === 'linux'

export type Access = 'read' | 'write' | 'connect' | 'publish'
export type Answer = 'once' | 'run' | 'no'

export interface Question {
  access: string
  target: string
  program: string | null
}

export interface SandboxOptions {
  /** Where commands start, and the settings' relative paths. The default is the working directory. */
  workspace?: string
  /** With it, a write or connection that no rule names waits for its answer. A throw means no. */
  ask?: (question: Question) => Answer | Promise<Answer>
}

export interface SpawnOptions {
  cwd?: string
  /** It adds to this program's variables, and `undefined` takes one away. */
  env?: Readonly<Record<string, string | number | undefined>>
  /** With 0 there is no limit, as in `child_process`. */
  timeoutMs?: number
  /** Ends the command and all that it has started. */
  signal?: AbortSignal
}

export interface RunOptions extends SpawnOptions {
  input?: string | Uint8Array
  /** The bytes to keep of each stream. The default is 16 MiB. */
  maxOutput?: number
}

export interface Exit {
  exitCode: number
  /** The sandbox ended it. A status of 124 of its own does not count. */
  timedOut: boolean
  violations: Violation[]
  /** Its id in the history, if the settings have `record`. */
  run?: number
}

export interface Result extends Exit {
  stdout: string
  stderr: string
  truncated: boolean
}

/** A command that runs. Its streams end when it does. */
export interface Command {
  stdin: Writable
  stdout: Readable
  stderr: Readable
  exit: Promise<Exit>
  kill(): void
}

export interface Selection {
  /** The default is the last that changed something. */
  run?: number
  path?: string
}

export interface UndoOptions extends Selection {
  force?: boolean
  dryRun?: boolean
}

export interface Undone {
  restored: string[]
  left: { path: string; reason: string }[]
}

type Stdio = [Writable, Readable, Readable]

function start(words: string[], cwd: string, stdio: 'pipe' | 'ignore', hear: (message: Message) => void): [ChildProcess, Link] {
  const env = { ...process.env, SRT_LINK_FD: '3' }
  const errors = stdio === 'pipe' ? stdio : 'inherit'
  const child = spawn(program('srt'), ['--linked', '--quiet', ...words], { cwd, env, detached: true, stdio: [stdio, stdio, errors, 'pipe'] })
  const link = new Link(child.stdio[3] as Socket, hear).greet()
  child.on('error', () => link.socket.destroy())
  return [child, link]
}

/** Passes on what a command wrote. A process that it has left running is read too, or it would die of a closed pipe. */
function until(ended: Promise<unknown>, source: Readable, output: PassThrough): void {
  source.on('error', () => {}).on('end', () => source.destroy())
  source.pipe(output, { end: false })
  void ended.then(async () => {
    let hasMore = true
    source.unpipe(output).on('data', (chunk: Buffer) => {
      hasMore = true
      if (output.writable) output.write(chunk)
    })
    source.resume()
    // What it wrote before its end is in the pipe by now, and that holds little.
    for (let turn = 0; turn < 64 && (hasMore || turn < 2); turn++) {
      hasMore = false
      await new Promise(setImmediate)
    }
    output.end()
    ;(source as Socket).unref?.()
  })
}

/** Rules, a workspace, and on Linux the processes, loopback and temporary files that its commands share. */
export class Sandbox implements AsyncDisposable {
  /** What `srt --in` and `srt-runtime allow --name` know it by. */
  name = ''
  readonly workspace: string
  readonly #create: object
  readonly #ask: SandboxOptions['ask']
  readonly #waiting: ((outcome: Message | SandboxError) => void)[] = []
  #owner?: [ChildProcess, Link]
  /** Each settles when one of the latest commands has started. */
  readonly #turns = Array.from({ length: MAX_STARTING }, () => Promise.resolve())
  #socket = ''
  #hasEnded = false

  private constructor(settings: object, options: SandboxOptions) {
    this.workspace = resolve(options.workspace ?? '.')
    this.#ask = options.ask
    this.#create = { type: 'create', settings, asks: options.ask ? ['write', 'connect'] : [] }
  }

  /** `settings` are those of a settings file. The sandbox ends with this program, and does not keep it running. */
  static async create(settings: object = {}, options: SandboxOptions = {}): Promise<Sandbox> {
    const box = new Sandbox(settings, options)
    if (!IS_LASTING) return box.run(['true']).then(() => box)
    const [child, link] = (box.#owner = start([], box.workspace, 'ignore', message => {
      if (message.type === 'question') void box.#answer(message).then(reply => box.#request(reply).catch(() => {}))
      if (['done', 'description', 'error'].includes(message.type)) box.#waiting.shift()?.(message)
    }))
    child.unref()
    void link.ended.then(cause => {
      box.#hasEnded = true
      box.#waiting.splice(0).forEach(settle => settle(cause))
    })
    const { name, socket } = (await box.#request(box.#create)) as { name: string; socket: string }
    // A socket's address has room for about a hundred bytes.
    const folder = openSync(dirname(socket), 'r')
    void link.ended.then(() => closeSync(folder))
    box.#socket = `/proc/self/fd/${folder}/${name}`
    box.name = name
    return box
  }

  async #request(message: object): Promise<Message> {
    if (!this.#owner) throw new SandboxError("on macOS a sandbox's rules are fixed; make another, or pass `ask`")
    if (this.#hasEnded) throw new SandboxError('the sandbox has ended')
    const link = this.#owner[1]
    link.socket.ref()
    link.send(message)
    const outcome = await new Promise<Message | SandboxError>(settle => this.#waiting.push(settle))
    if (this.#waiting.length === 0) link.socket.unref()
    if (outcome instanceof SandboxError) throw outcome
    if (outcome.type === 'error') throw errorOf(outcome)
    return outcome
  }

  async #answer({ id, access, target, program }: Question & { id: number }): Promise<object> {
    const given = await (async () => this.#ask?.({ access, target, program }))().catch((error: Error) => process.emitWarning(`ask failed, which means no: ${error}`))
    return { type: 'answer', id, answer: given === 'once' || given === 'run' ? given : 'no' }
  }

  /** Starts a command. A string is for bash, and a list is a program and its arguments. */
  spawn(command: string | readonly string[], { cwd = '.', env, timeoutMs, signal }: SpawnOptions = {}): Command {
    signal?.throwIfAborted()
    if (this.#hasEnded) throw new SandboxError('the sandbox has ended')
    const words = typeof command === 'string' ? ['bash', '-c', command] : command
    const violations: Violation[] = []
    let settle: (outcome: Exit | SandboxError) => void
    const outcome = new Promise<Exit | SandboxError>(resolve => (settle = resolve))
    const send = (message: object) => void started.then(([link]) => link.send(message)).catch(() => {})
    const hear = (message: Message) => {
      if (message.type === 'exited') settle({ exitCode: message.status, timedOut: message.timedOut, run: message.run, violations })
      if (message.type === 'error') settle(errorOf(message))
      if (message.type === 'question') void this.#answer(message).then(send)
      if (message.type === 'event' && !message.event.allowed && violations.length < MAX_VIOLATIONS) violations.push(message.event)
    }
    const variables = env && Object.entries({ ...process.env, ...env }).filter(([, value]) => value !== undefined)
    const common = { timeoutMs: timeoutMs ? Math.ceil(timeoutMs) : undefined, environment: variables?.map(pair => pair.map(String)) }
    const started = IS_LASTING ? this.#startInside(words, cwd, common, hear) : this.#startApart(words, cwd, common, hear)
    const [stdin, stdout, stderr] = [new PassThrough(), new PassThrough(), new PassThrough()]
    const join = ([link, [input, output, errors]]: [Link, Stdio]) => {
      void link.ended.then(cause => settle(cause))
      stdin.pipe(input.on('error', () => stdin.unpipe().resume()))
      until(outcome, output, stdout)
      until(outcome, errors, stderr)
      void outcome.then(() => {
        link.socket.destroy()
        input.destroy()
        stdin.unpipe().resume()
      })
    }
    started.then(join, (cause: SandboxError) => {
      settle(cause)
      stdout.end()
      stderr.end()
      stdin.resume()
    })
    const kill = () => send(IS_LASTING ? { type: 'signal', signal: 9, tree: true } : { type: 'close' })
    signal?.addEventListener('abort', kill)
    const exit = outcome.then(exit => {
      signal?.removeEventListener('abort', kill)
      signal?.throwIfAborted()
      if (exit instanceof SandboxError) throw exit
      return exit
    })
    exit.catch(() => {})
    return { stdin, stdout, stderr, exit, kill }
  }

  async #startInside(command: readonly string[], directory: string, common: object, hear: (message: Message) => void): Promise<[Link, Stdio]> {
    const endTurn = await this.#takeTurn()
    if (this.#hasEnded) {
      endTurn()
      throw new SandboxError('the sandbox has ended')
    }
    const [[stdin, stdinId], [stdout, stdoutId], [stderr, stderrId]] = [lend(this.#socket), lend(this.#socket), lend(this.#socket)]
    let hasStarted = false
    const link = new Link(connect(this.#socket), message => {
      if (message.type === 'started') {
        hasStarted = true
        endTurn()
      }
      hear(message)
    }).greet()
    void link.ended.then(() => {
      endTurn()
      if (!hasStarted) [stdin, stdout, stderr].forEach(socket => socket.destroy())
    })
    try {
      link.send({ type: 'spawn', command, directory, lent: await Promise.all([stdinId, stdoutId, stderrId]), ...common })
    } catch (error) {
      link.socket.destroy()
      throw error
    }
    return [link, [stdin, stdout, stderr]]
  }

  /** Waits until fewer than `MAX_STARTING` commands are starting. Gives the function that lets another in. */
  async #takeTurn(): Promise<() => void> {
    const oldest = this.#turns.shift()
    let end = () => {}
    this.#turns.push(new Promise(resolve => (end = resolve)))
    await oldest
    return end
  }

  async #startApart(command: readonly string[], directory: string, common: object, hear: (message: Message) => void): Promise<[Link, Stdio]> {
    const [child, link] = start(['--workspace', this.workspace, '--', ...command], resolve(this.workspace, directory), 'pipe', hear)
    link.send({ ...this.#create, ...common })
    return [link, [child.stdin!, child.stdout!, child.stderr!]]
  }

  /** Runs a command to its end. */
  async run(command: string | readonly string[], options: RunOptions = {}): Promise<Result> {
    const running = this.spawn(command, options)
    let truncated = false
    const collect = async (stream: Readable) => {
      const chunks: Buffer[] = []
      let room = options.maxOutput ?? 16 << 20
      for await (const chunk of stream as AsyncIterable<Buffer>) {
        truncated ||= chunk.length > room
        if (room > 0) chunks.push(chunk.subarray(0, room))
        room = Math.max(0, room - chunk.length)
      }
      return Buffer.concat(chunks).toString()
    }
    running.stdin.end(options.input)
    const [stdout, stderr, exit] = await Promise.all([collect(running.stdout), collect(running.stderr), running.exit])
    return { ...exit, stdout, stderr, truncated }
  }

  /** Widens the sandbox, for running commands too. */
  async allow(access: Access, target: string | number): Promise<void> {
    await this.#request({ type: 'grant', access, target: this.#target(access, String(target)) })
  }

  /** Narrows it. Connections that are now denied close, and open files stay open. */
  async revoke(access: Access, target: string | number): Promise<void> {
    await this.#request({ type: 'revoke', access, target: this.#target(access, String(target)) })
  }

  #target(access: Access, target: string): string {
    return access === 'read' || access === 'write' ? resolve(this.workspace, target.replace(/^~(?=\/|$)/, homedir)) : target
  }

  /** The recorded runs of the workspace, oldest first. It needs `record` in the settings. */
  async history(): Promise<{ id: number; command: string; status: number | null; files: number }[]> {
    return JSON.parse(await this.#tool(['history', '--json'], {}))
  }

  /** A patch of what a run has changed. */
  diff(selection: number | Selection = {}): Promise<string> {
    return this.#tool(['diff'], typeof selection === 'object' ? selection : { run: selection })
  }

  /** Puts that back, but for what someone else has changed too. */
  async undo(selection: number | UndoOptions = {}): Promise<Undone> {
    const options = typeof selection === 'object' ? selection : { run: selection }
    const flags = [...(options.force ? ['--force'] : []), ...(options.dryRun ? ['--dry-run'] : [])]
    return JSON.parse(await this.#tool(['undo', '--json', ...flags], options))
  }

  #tool(words: string[], { run, path }: Selection): Promise<string> {
    const selection = [run?.toString(), path && resolve(this.workspace, path)].filter(part => part !== undefined)
    return new Promise((resolve, reject) =>
      execFile(program('srt-runtime'), [...words, ...selection], { cwd: this.workspace, maxBuffer: Infinity }, (error, stdout, stderr) =>
        error && error.code !== 1 ? reject(new SandboxError(stderr.trim() || error.message)) : resolve(stdout),
      ),
    )
  }

  /** Ends the sandbox and all that runs in it. */
  async close(): Promise<void> {
    if (!this.#owner) return
    const [child, link] = this.#owner
    link.send({ type: 'close' })
    this.#hasEnded = true
    child.ref()
    if (child.exitCode === null && child.signalCode === null) await once(child, 'exit')
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close()
  }
}
