// The npm package's names for Windows, so that a program which imports them loads. There is no sandbox there.

export class WindowsSandboxError extends Error {
  override name = 'WindowsSandboxError'

  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message)
  }
}

const unsupported: (...given: unknown[]) => never = () => {
  throw new WindowsSandboxError('unsupported', 'srt-runtime has no sandbox for Windows; use WSL 2')
}

export const isUncPath = (path: string): boolean => /^[\\/]{2}(?:\?[\\/]UNC[\\/]|[^\\/?.])/i.test(path)

export const DEFAULT_WINDOWS_PROXY_PORT_RANGE = [60080, 60089] as const
export const SRT_WIN_DISPATCH_ARG1 = '--srt-win'
export const VENDORED_SRT_WIN_EXE = ''
export const WINDOWS_ALLOW_LOOPBACK_EFFECT = ''
export const WINDOWS_LOOPBACK_PROBE_PORT = 1
export const WINDOWS_PROFILE_READ_ENV_VARS: readonly string[] = []

export const getSrtWinPath = unsupported
export const resolveSrtWin = unsupported
export const checkWindowsSandboxStatus = unsupported
export const checkWindowsSandboxStatusAsync = unsupported
export const getWindowsWfpStatus = unsupported
export const getWindowsWfpStatusAsync = unsupported
export const verifyWindowsWfpEgress = unsupported
export const getWindowsSandboxUserStatus = unsupported
export const getWindowsSandboxUserStatusAsync = unsupported
export const getWindowsSandboxCaCert = unsupported
export const windowsTrustCa = unsupported
export const windowsTrustCaAsync = unsupported
export const ensurePersistentWindowsCa = unsupported
export const windowsStateDir = unsupported
export const installWindowsSandbox = unsupported
export const installWindowsSandboxAsync = unsupported
export const checkWindowsDependenciesAsync = unsupported
export const uninstallWindowsSandbox = unsupported
export const windowsInstallInstructions = unsupported
export const stampWindowsAcl = unsupported
export const restoreWindowsAcl = unsupported
export const grantWindowsAcl = unsupported
export const revokeWindowsAcl = unsupported
export const revokeWindowsAclChecked = unsupported
export const grantWindowsProfileRead = unsupported
export const forgetWindowsProfileRead = unsupported
export const forgetWindowsProfileReadAsync = unsupported
export const getWindowsProfileReadStatus = unsupported
export const getWindowsProfileReadStatusAsync = unsupported
export const windowsProfileReadEnv = unsupported
export const windowsProfileExclusionConflicts = unsupported
export const windowsProfileGrantSkipReason = unsupported
export const windowsProfileGrantNotice = unsupported
export const expandWindowsFsPaths = unsupported
export const buildGitConfigEnv = unsupported
export const parseWindowsBinShell = unsupported
export const parseWindowsSandboxError = unsupported
