// The npm package's `SandboxManager`.

import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync } from 'node:fs'
import { constants } from 'node:os'
import type { Readable, Writable } from 'node:stream'
import { isDeepStrictEqual } from 'node:util'
import type { FilesystemPathEntry, SandboxRuntimeConfig } from './config.js'
import { SandboxError, type Violation, program } from './link.js'
import { getDefaultWritePaths } from './platform.js'
import { type Label, Session } from './session.js'
import { SandboxViolationStore, encodeCommand } from './violations.js'

export interface NetworkHostPattern {
  host: string
  port: number | undefined
}
export type SandboxAskCallback = (params: NetworkHostPattern) => Promise<boolean | { allow: false; reason: string }>
export interface FsReadRestrictionConfig {
  denyOnly: string[]
  allowWithinDeny?: string[]
}
export interface FsWriteRestrictionConfig {
  allowOnly: string[]
  denyWithinAllow: string[]
}
export interface NetworkRestrictionConfig {
  allowedHosts?: string[]
  deniedHosts?: string[]
}
export interface CredentialRestrictionConfig {
  denyReadPaths: string[]
  unsetEnvVars: string[]
  setEnvVars: Record<string, string>
}
export interface SandboxDependencyCheck {
  errors: string[]
  warnings: string[]
}
export interface WrapWithSandboxOptions {
  commandId?: string
  commandText?: string
}
export interface SpawnSandboxedOptions extends WrapWithSandboxOptions {
  binShell?: string
  customConfig?: Partial<SandboxRuntimeConfig>
  cwd?: string
  timeoutMs?: number
  env?: Readonly<Record<string, string>>
}
export interface SandboxedProcess {
  readonly pid: number
  readonly stdin: Writable | null
  readonly stdout: Readable | null
  readonly stderr: Readable | null
  wait(): Promise<{ exitCode: number; timedOut: boolean }>
  kill(): void
  dispose(): void
}
/** All of these are for Windows. */
export type SandboxInitializeOptions = Record<string, unknown>
export type CheckDependenciesOptions = Record<string, unknown>

export class SandboxInitializeConflictError extends Error {
  override name = 'SandboxInitializeConflictError'
  readonly code = 'initialize_conflict'

  constructor() {
    super('the sandbox is being initialized with another configuration')
  }
}

const NOTHING: SandboxRuntimeConfig = { network: { allowedDomains: [], deniedDomains: [] }, filesystem: { denyRead: [], allowWrite: [], denyWrite: [] } }
const store = new SandboxViolationStore()
let config: SandboxRuntimeConfig | undefined
let session: Session | undefined
let opening: Promise<Session> | undefined
let callback: SandboxAskCallback | undefined

const quote = (word: string) => (/^[\w/.:-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`)
const spelled = (entries: FilesystemPathEntry[] = []) => entries.map(entry => (typeof entry === 'string' ? entry.replace(/\/\*\*$/, '') : entry.path))

function refused({ operation, target, rule }: Violation, { key, text }: Label): void {
  // A name from a command must not end the line, nor the block that a model reads.
  const line = `deny ${operation} ${target} (${rule.key})`.replace(/[<>\p{Cc}]/gu, ' ')
  store.addViolation({ line, command: text, encodedCommand: encodeCommand(key), timestamp: new Date() })
}

function open(): Promise<Session> {
  const ask = callback && (async (host: string, port: number) => (await callback?.({ host, port })) === true)
  return (opening ??= Session.open(config ?? NOTHING, { ask, refused }).then(
    opened => {
      session = opened
      if (config && config !== opened.config) opened.update(config)
      return opened
    },
    error => {
      opening = config = undefined
      throw error
    },
  ))
}

async function wrap(command: string, { binShell, customConfig, commandId, commandText, timeoutMs }: SpawnSandboxedOptions): Promise<string[]> {
  const label = { key: (commandId ?? command).slice(0, 100), text: (commandText ?? command).slice(0, 4096) }
  const front = (await open()).words({ custom: customConfig, commandId }, label)
  return [...front, ...(timeoutMs ? ['--timeout', `${Math.ceil(timeoutMs)}ms`] : []), '--', binShell || 'bash', '-c', command]
}

export const SandboxManager = {
  askCallbackDenyReason: true as const,

  async initialize(runtimeConfig: SandboxRuntimeConfig, ask?: SandboxAskCallback, ...unused: [boolean?, SandboxInitializeOptions?]): Promise<void> {
    void unused
    if (opening && config && !session && !isDeepStrictEqual(config, runtimeConfig)) throw new SandboxInitializeConflictError()
    if (opening && config) return void (await opening)
    if (opening) await SandboxManager.reset()
    config = runtimeConfig
    callback = ask
    await open()
  },

  updateConfig(newConfig: SandboxRuntimeConfig): void {
    session?.update(newConfig)
    config = newConfig
  },

  async reset(): Promise<void> {
    ;(await opening?.catch(() => undefined))?.close()
    config = session = opening = callback = undefined
  },

  async wrapWithSandbox(command: string, binShell?: string, customConfig?: Partial<SandboxRuntimeConfig>, signal?: AbortSignal, options?: WrapWithSandboxOptions): Promise<string> {
    signal?.throwIfAborted()
    return (await wrap(command, { binShell, customConfig, ...options })).map(quote).join(' ')
  },

  async wrapWithSandboxArgv(
    command: string,
    binShell?: string,
    customConfig?: Partial<SandboxRuntimeConfig>,
    signal?: AbortSignal,
    _cwd?: string,
    options?: WrapWithSandboxOptions,
  ): Promise<{ argv: string[]; env: NodeJS.ProcessEnv }> {
    signal?.throwIfAborted()
    return { argv: await wrap(command, { binShell, customConfig, ...options }), env: process.env }
  },

  async spawnSandboxed(command: string, options: SpawnSandboxedOptions = {}): Promise<SandboxedProcess> {
    const [file, ...words] = await wrap(command, options)
    const [child, began] = [spawn(file, words, { cwd: options.cwd, env: { ...process.env, ...options.env } }), performance.now()]
    await once(child, 'spawn')
    const ended = once(child, 'exit').then(([code, signal]) => ({
      exitCode: (code as number | null) ?? 128 + constants.signals[signal as NodeJS.Signals],
      timedOut: code === 124 && performance.now() - began >= (options.timeoutMs || Infinity),
    }))
    const kill = () => void child.kill('SIGKILL')
    return { pid: child.pid!, stdin: child.stdin, stdout: child.stdout, stderr: child.stderr, wait: () => ended, kill, dispose: kill }
  },

  registerCommandNetworkLists(commandId: string, lists: { allowedDomains?: string[] }): void {
    if (!session) throw new SandboxError('call initialize first')
    session.lists.set(commandId, lists.allowedDomains ?? [])
    session.update(session.config, commandId)
  },

  unregisterCommandNetworkLists(commandId: string): void {
    if (session?.lists.delete(commandId)) session.update(session.config, commandId)
  },

  getSandboxViolationStore: (): SandboxViolationStore => store,

  annotateStderrWithSandboxFailures(command: string, stderr: string): string {
    const lines = store.getViolationsForCommand(command).map(violation => `${violation.line}\n`)
    return lines.length === 0 ? stderr : `${stderr}\n<sandbox_violations>\n${lines.join('')}</sandbox_violations>`
  },

  isSupportedPlatform: (): boolean => ['linux', 'darwin'].includes(process.platform),
  isSandboxingEnabled: (): boolean => config !== undefined,
  checkDependencies(...unused: [{ command: string; args?: string[] }?, CheckDependenciesOptions?]): SandboxDependencyCheck {
    void unused
    return { errors: existsSync(program('srt')) ? [] : [`${program('srt')} is missing`], warnings: [] }
  },
  checkDependenciesAsync: async (...given: [{ command: string; args?: string[] }?, CheckDependenciesOptions?]): Promise<SandboxDependencyCheck> =>
    SandboxManager.checkDependencies(...given),
  waitForNetworkInitialization: async (): Promise<boolean> => config !== undefined && (await open().then(Boolean, () => false)),

  getConfig: (): SandboxRuntimeConfig | undefined => config,
  getFsReadConfig: (): FsReadRestrictionConfig => ({ denyOnly: spelled(config?.filesystem?.denyRead), allowWithinDeny: spelled(config?.filesystem?.allowRead) }),
  getFsWriteConfig: (): FsWriteRestrictionConfig => ({
    allowOnly: [...getDefaultWritePaths(), ...spelled(config?.filesystem?.allowWrite)],
    denyWithinAllow: spelled(config?.filesystem?.denyWrite),
  }),
  getNetworkRestrictionConfig: (): NetworkRestrictionConfig => ({
    ...(config?.network?.allowedDomains && { allowedHosts: config.network.allowedDomains }),
    ...(config?.network?.deniedDomains?.length ? { deniedHosts: config.network.deniedDomains } : {}),
  }),
  getAllowUnixSockets: () => config?.network?.allowUnixSockets,
  getAllowLocalBinding: () => config?.network?.allowLocalBinding,
  getAllowMachLookup: () => config?.network?.allowMachLookup,
  getIgnoreViolations: () => config?.ignoreViolations,
  getEnableWeakerNestedSandbox: () => config?.enableWeakerNestedSandbox,

  // Each command has a proxy of its own, which holds the secrets and cannot be reached from outside.
  getProxyPort: (): number | undefined => config?.network?.httpProxyPort,
  getSocksProxyPort: (): number | undefined => config?.network?.socksProxyPort,
  getProxyAuthToken: (): string | undefined => undefined,
  getLinuxHttpSocketPath: (): string | undefined => undefined,
  getLinuxSocksSocketPath: (): string | undefined => undefined,
  getMitmCA: (): undefined => undefined,
  getSentinelRegistry: (): ReadonlyMap<string, never> => new Map<string, never>(),
  getAwsPairRegistry: (): ReadonlyMap<string, never> => new Map<string, never>(),
  getMaskedFileStore: (): ReadonlyMap<string, never> => new Map<string, never>(),
  // Every pattern is enforced, and a command leaves nothing behind.
  getLinuxGlobPatternWarnings: (): string[] => [],
  cleanupAfterCommand(): void {},

  getWindowsBackend: (): undefined => undefined,
  getWindowsProfileRead: (): undefined => undefined,
  getWindowsProfileReadRefresh: (): undefined => undefined,
  getWindowsProfileReadWarnings: (): never[] => [],
}
