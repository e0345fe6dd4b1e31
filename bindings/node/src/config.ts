// The npm package's schemas. They give the shape; `srt` checks what the entries say when it starts.

import { z } from 'zod'
import type { FilterRequestCallback } from './requests.js'
import type { NetworkGrant, NetworkRestriction, RuleCallbacks } from './rules.js'

const text = z.string().min(1)
const texts = z.array(text)
const flag = z.boolean()
const port = z.number().int().min(1).max(65535)
const host = text.refine(entry => !/:\/\/|\s/.test(entry), 'expected a host, such as example.com or *.example.com')
const hosts = z.array(host)
const paths = z.array(z.union([text, z.object({ path: text, literal: flag.optional() })]))
const isEntry = (entry: unknown) => typeof entry === 'string' || (typeof entry === 'object' && entry !== null && 'path' in entry)
const grants = z.array(z.custom<NetworkGrant>(isEntry))
const restrictions = z.array(z.custom<NetworkRestriction>(isEntry))
const unsignable = z.enum(['deny', 'passthrough'])
const optional = <Shape extends z.ZodRawShape>(shape: Shape) => z.object(shape).partial()

export const NetworkConfigSchema = optional({
  default: z.literal('deny'),
  deniedDomainReasons: z.record(text),
  allowRead: grants,
  allowWrite: grants,
  askRead: restrictions,
  askWrite: restrictions,
  denyRead: restrictions,
  denyWrite: restrictions,
  ruleCallbacks: z.custom<RuleCallbacks>(value => typeof value === 'object'),
  strictAllowlist: flag,
  deniedResolvedAddresses: texts,
  allowUnixSockets: texts,
  allowAllUnixSockets: flag,
  allowLocalBinding: flag,
  allowLocalPorts: z.array(port),
  allowMachLookup: texts,
  httpProxyPort: port,
  socksProxyPort: port,
  mitmProxy: z.object({ socketPath: text, domains: hosts }),
  filterRequest: z.custom<FilterRequestCallback>(value => typeof value === 'function'),
  allowPlaintextHeaderSet: flag,
  stripResponseHeaders: texts,
  refuseOpaqueTunnels: flag,
  requireHostMatch: flag,
  ambiguousRequestTarget: z.enum(['refuse', 'asSpelled', 'normalize']),
  tlsTerminate: optional({ caCertPath: text, caKeyPath: text, excludeDomains: hosts, extraCaCertPaths: texts, maxTunnels: z.number().int(), handshakeTimeoutMs: z.number().int() }),
  parentProxy: optional({ http: text, https: text, noProxy: z.string() }),
}).extend({ allowedDomains: hosts, deniedDomains: hosts })

export const FilesystemConfigSchema = optional({ default: z.enum(['deny', 'allow']), disabled: flag, allowRead: paths, allowGitConfig: flag }).extend({
  denyRead: paths,
  allowWrite: paths,
  denyWrite: paths,
})

const credential = optional({ extract: text, onExtractNoMatch: z.enum(['warn', 'deny', 'error']), decode: z.enum(['jwt']), maskClaims: texts, injectHosts: hosts }).extend({
  mode: z.enum(['deny', 'mask']),
})
const credentialFile = credential.extend({ path: text, maskDuplicates: flag.optional() })
const credentialVariable = credential.extend({ name: text })

export const CredentialsConfigSchema = optional({
  files: z.array(credentialFile),
  envVars: z.array(credentialVariable),
  allowPlaintextInject: flag,
  awsPairs: z.array(z.object({ accessKeyIdVar: text, secretAccessKeyVar: text, sessionTokenVar: text.optional() }).strict()),
  sigv4: optional({ streaming: unsignable, presigned: unsignable, sigv4a: unsignable }).strict(),
}).strict()

export const IgnoreViolationsConfigSchema = z.record(z.array(z.string()))
export const RipgrepConfigSchema = optional({ args: z.array(z.string()), argv0: z.string() }).extend({ command: z.string() })
export const GitConfigSchema = optional({ safeDirectories: texts })
export const SrtWinConfigSchema = z.object({ path: text })
export const WindowsConfigSchema = optional({
  backend: z.enum(['mxc', 'srt-win']),
  sandboxUser: text,
  sublayerGuid: text,
  wfpSublayerGuid: text,
  proxyPortRange: z.tuple([port, port]),
  srtWin: SrtWinConfigSchema,
})

export const SandboxRuntimeConfigSchema = optional({
  default: z.enum(['deny', 'allow']),
  credentials: CredentialsConfigSchema,
  ignoreViolations: IgnoreViolationsConfigSchema,
  enableWeakerNestedSandbox: flag,
  allowNestedUserNamespaces: flag,
  enableWeakerNetworkIsolation: flag,
  allowAppleEvents: flag,
  ripgrep: RipgrepConfigSchema,
  mandatoryDenySearchDepth: z.number().int().min(1).max(10),
  allowPty: flag,
  seccomp: optional({ applyPath: z.string(), argv0: z.string() }),
  bwrapPath: text,
  socatPath: text,
  javaAgentJarPath: text,
  windows: WindowsConfigSchema,
  git: GitConfigSchema,
}).extend({ network: NetworkConfigSchema, filesystem: FilesystemConfigSchema })

export type SandboxRuntimeConfig = z.infer<typeof SandboxRuntimeConfigSchema>
export type NetworkConfig = z.infer<typeof NetworkConfigSchema>
export type FilesystemConfig = z.infer<typeof FilesystemConfigSchema>
export type FilesystemPathEntry = z.infer<typeof paths>[number]
export type CredentialsConfig = z.infer<typeof CredentialsConfigSchema>
export type CredentialFileConfig = z.infer<typeof credentialFile>
export type CredentialEnvVarConfig = z.infer<typeof credentialVariable>
export type CredentialMode = z.infer<typeof credential>['mode']
export type IgnoreViolationsConfig = z.infer<typeof IgnoreViolationsConfigSchema>
export type GitConfig = z.infer<typeof GitConfigSchema>
export type SrtWinConfig = z.infer<typeof SrtWinConfigSchema>
export type WindowsConfig = z.infer<typeof WindowsConfigSchema>
