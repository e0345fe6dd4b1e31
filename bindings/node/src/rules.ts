// The npm package's functions for reading rules on requests, for programs that have a proxy of their own.
// No sandbox goes by them: `srt` judges its own requests.

import type { RequestInfo } from './requests.js'

interface Paths {
  path?: string | string[]
  when?: unknown
}
export type NetworkGrant = string | (Paths & Required<Pick<Paths, 'path'>>)
export type NetworkRestriction = string | (Exclude<NetworkGrant, string> & { unless?: (string | Paths)[]; reason?: string; yesLasts?: 'request' | 'session' })
export type NetworkRuleLists = { [key in 'allowRead' | 'allowWrite']?: NetworkGrant[] } & {
  [key in 'askRead' | 'askWrite' | 'denyRead' | 'denyWrite']?: NetworkRestriction[]
}

interface Match {
  paths?: RegExp[]
  when?: unknown
}
export type HostRule = Match & { only?: 'reads' | 'writes'; unless: Match[]; reason?: string; yesLasts?: 'request' | 'session' }
export type HostRules = Record<'allow' | 'ask' | 'deny', HostRule[]>
export type RuleVerdict = { action: 'allow' | 'unlisted' } | { action: 'ask'; rules: HostRule[] } | { action: 'deny'; reason: string }
export type RuleQuestion = { host: string; port: number; rules: HostRule[] } & (
  | { about: 'address' | 'tunnel' }
  | { about: 'unlisted' | 'request'; request: Request; method: string; path: string }
)
export interface RuleCallbacks {
  ask?: (question: RuleQuestion) => true | string | Promise<true | string>
  holds?: (when: unknown, request: Request) => boolean | Promise<boolean>
}
export type NetworkRules = NetworkRuleLists & { ruleCallbacks?: RuleCallbacks }

const LISTS = [
  ['allowRead', 'allow', 'reads'],
  ['allowWrite', 'allow', undefined],
  ['askRead', 'ask', undefined],
  ['askWrite', 'ask', 'writes'],
  ['denyRead', 'deny', undefined],
  ['denyWrite', 'deny', 'writes'],
] as const
const DENIED = 'denied by a network rule'

export const hostOfRulePath = (path: string): string => path.split('/')[0]
export const hasNetworkRules = (lists: NetworkRuleLists): boolean => LISTS.some(([key]) => lists[key]?.length)
export const isForWholeHost = (rule: HostRule): boolean => !rule.only && !rule.paths && rule.when === undefined && rule.unless.length === 0
export const mustBeRead = (rules: HostRules): boolean =>
  rules.deny.concat(rules.ask).some(rule => !isForWholeHost(rule)) || (rules.allow.length > 0 && !rules.allow.some(isForWholeHost))

/** A path as the rules see it. A byte that is no text becomes NUL. */
export function decodedPath(url: URL): string {
  const decode = (escapes: string) => Buffer.from(escapes.replaceAll('%', ''), 'hex').toString().replaceAll('\ufffd', '\0')
  return url.pathname.replace(/(%[\da-f]{2})+/gi, decode).replace(/\/+/g, '/')
}

function source(glob: string, one: string): string {
  const wildcards: Record<string, string> = { '**/': '(?:.*/)?', '**': '.*', '*': `${one}*`, '?': one }
  return glob.replace(/\*\*\/?|[*?.+^${}()|\\]/g, part => wildcards[part] ?? `\\${part}`)
}

/** What of `entry` is about this host, if any of it is. */
function matchOn(entry: string | Paths, host: string, port: number | undefined, restricts: boolean): Match | undefined {
  const { path, when } = typeof entry === 'string' ? { path: entry, when: undefined } : entry
  const isOnHost = (one: string) => {
    const [, name, own] = /^(.*?)(?::(\d+))?$/.exec(hostOfRulePath(one))!
    return (own === undefined || (port === undefined ? restricts : Number(own) === port)) && new RegExp(`^${source(name, '.')}$`, 'i').test(host)
  }
  const globs = [path ?? '*'].flat().filter(isOnHost).map(one => one.slice(hostOfRulePath(one).length).replace(/\/(\*\*)?$/, ''))
  const tail = (glob: string) => (restricts ? '(?:[/.;].*)?' : /[*?[]/.test(glob) ? '/?' : '(?:/.*)?')
  const paths = globs.includes('') ? undefined : globs.map(glob => new RegExp(`^${source(glob, restricts ? '.' : '[^/]')}${tail(glob)}$`, 'is'))
  return globs.length > 0 ? { paths, when } : undefined
}

export function rulesOnHost(lists: NetworkRuleLists, host: string, port: number | undefined): HostRules {
  const rules: HostRules = { allow: [], ask: [], deny: [] }
  for (const [key, kind, only] of LISTS) {
    for (const entry of (lists[key] ?? []) as NetworkRestriction[]) {
      const match = matchOn(entry, host, port, kind !== 'allow')
      const { unless = [], reason, yesLasts } = typeof entry === 'string' ? ({} as Exclude<NetworkRestriction, string>) : entry
      if (match) rules[kind].push({ ...match, only, reason, yesLasts, unless: unless.flatMap(one => matchOn(one, host, port, false) ?? []) })
    }
  }
  return rules
}

export function verdictOnRequest(rules: HostRules, method: string, url: URL, holds: (when: unknown) => boolean): RuleVerdict {
  const [path, kind] = [decodedPath(url), ['GET', 'HEAD'].includes(method) ? 'reads' : 'writes']
  const fits = ({ paths, when }: Match) => (paths?.some(one => one.test(path)) ?? true) && (when === undefined || holds(when))
  const applies = (rule: HostRule) => (rule.only ?? kind) === kind && fits(rule) && !rule.unless.some(fits)
  try {
    const [denial, asking] = [rules.deny.find(applies), rules.ask.filter(rule => !isForWholeHost(rule) && applies(rule))]
    if (denial) return { action: 'deny', reason: denial.reason ?? DENIED }
    if (asking.length > 0) return { action: 'ask', rules: asking }
    return { action: rules.allow.length > 0 && !rules.allow.some(applies) ? 'unlisted' : 'allow' }
  } catch {
    return { action: 'deny', reason: 'a condition of a network rule could not be judged' }
  }
}

async function refusalOf(network: NetworkRules, question: RuleQuestion): Promise<string | undefined> {
  const answer = await network.ruleCallbacks?.ask?.(question)
  if (answer !== true) return typeof answer === 'string' ? answer : (question.rules[0]?.reason ?? 'nobody has allowed it')
}

export async function judgeConnection(network: NetworkRules, host: string, port: number, sight: 'read' | 'unread' | 'tunnel'): Promise<string | true | undefined> {
  const rules = rulesOnHost(network, host, port)
  const [denial, asking, isBlind] = [rules.deny.find(isForWholeHost), rules.ask.filter(isForWholeHost), sight !== 'read' && mustBeRead(rules)]
  if (denial) return denial.reason ?? DENIED
  if (isBlind && (sight === 'unread' || rules.deny.length > 0)) return 'a network rule needs to see the requests to this host; see network.tlsTerminate'
  let refusal = asking.length > 0 ? await refusalOf(network, { about: 'address', host, port, rules: asking }) : undefined
  if (isBlind) refusal ??= await refusalOf(network, { about: 'tunnel', host, port, rules: rules.ask })
  return refusal ?? (rules.allow.length + asking.length > 0 ? true : undefined)
}

export async function refusalOfRequest(network: NetworkRules, request: Request, info?: RequestInfo): Promise<string | undefined> {
  const url = new URL(request.url)
  const [host, port, path] = [url.hostname.replace(/\.$/, ''), Number(url.port) || (url.protocol === 'http:' ? 80 : 443), decodedPath(url)]
  const [rules, judged] = [rulesOnHost(network, host, port), await judgeConnection(network, host, port, 'read')]
  if (typeof judged === 'string' || !mustBeRead(rules)) return typeof judged === 'string' ? judged : undefined
  const isOdd = (name: string, at: number, all: string[]) => /^\.\.?(;|$)|[\\\p{Cc}]|%(2e|2f|5c)/iu.test(name) || (name.includes(';') && at + 1 < all.length)
  if (info?.requestTargetIsAmbiguous || path.split('/').some(isOdd)) return 'servers differ in what this path means'
  const carries = ([name, value]: [string, string]) => (name === 'content-length' ? value !== '0' : name === 'transfer-encoding' || /^x.*method/.test(name))
  const method = ['GET', 'HEAD'].includes(request.method) && [...request.headers].some(carries) ? 'POST' : request.method
  const known = new Map<unknown, unknown>()
  for (;;) {
    const wanted: unknown[] = []
    const verdict = verdictOnRequest(rules, method, url, when => {
      if (!known.has(when)) wanted.push(when)
      if (typeof known.get(when) !== 'boolean') throw new TypeError()
      return known.get(when) as boolean
    })
    if (wanted.length > 0) known.set(wanted[0], await (async () => network.ruleCallbacks?.holds?.(wanted[0], request))().catch(() => undefined))
    else if (verdict.action === 'allow') return undefined
    else if (verdict.action === 'deny') return verdict.reason
    else {
      const [about, asking] = verdict.action === 'ask' ? (['request', verdict.rules] as const) : (['unlisted', [] as HostRule[]] as const)
      return refusalOf(network, { about, rules: asking, host, port, request, method, path })
    }
  }
}
