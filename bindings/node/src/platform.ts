// The npm package's small functions about paths and the system.

import { realpathSync } from 'node:fs'
import { release } from 'node:os'
import type { FsWriteRestrictionConfig } from './manager.js'

export type Platform = 'macos' | 'linux' | 'windows' | 'unknown'
export type LinuxSandboxProfileErrorCode = string

export class LinuxSandboxProfileError extends Error {
  override name = 'LinuxSandboxProfileError'

  constructor(
    readonly code: LinuxSandboxProfileErrorCode,
    message: string,
    cause?: unknown,
  ) {
    super(message, { cause })
  }
}

/** What every command can write, beside its private temporary folders. */
export const getDefaultWritePaths = (): string[] => ['/dev/stdout', '/dev/stderr', '/dev/null', '/dev/tty']

export const writeRootsOf = (config: FsWriteRestrictionConfig & { literalAllowOnly?: string[] }): string[] => [...config.allowOnly, ...(config.literalAllowOnly ?? [])]

export const realPathOf = (path: string): string => realpathSync.native(path)

export const getWslVersion = (): string | undefined => /WSL(\d+)/i.exec(release())?.[1] ?? (/microsoft/i.test(release()) ? '1' : undefined)
