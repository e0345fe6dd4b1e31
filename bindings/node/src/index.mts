// For `import`. zod has one set of classes for `import` and another for `require`, and dependants test
// our schemas with `instanceof`. So the schemas are built for each, and all that has state only once.

export * from './index.js'
export {
  CredentialsConfigSchema,
  FilesystemConfigSchema,
  GitConfigSchema,
  IgnoreViolationsConfigSchema,
  NetworkConfigSchema,
  RipgrepConfigSchema,
  SandboxRuntimeConfigSchema,
  SrtWinConfigSchema,
  WindowsConfigSchema,
} from './config.mjs'
