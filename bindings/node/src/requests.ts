// Showing the proxy's reviews to the callbacks of the settings.

import type { IncomingHttpHeaders } from 'node:http'
import type { HttpRequest, Link, Message, Review } from './link.js'
import { type RuleCallbacks, type RuleQuestion, decodedPath } from './rules.js'

export interface RequestDecision {
  action: 'allow' | 'deny'
  reason?: string
  status?: number
  mark?: string
  removeHeaders?: string[]
  setHeaders?: [string, string][]
  onResponse?: (status: number, headers: IncomingHttpHeaders) => void
}

export interface RequestInfo {
  scheme?: 'http' | 'https'
  sni?: string
  unshownBody?: () => Promise<boolean>
  target?: { host: string; port: number }
  requestTarget?: string
  normalizedRequestTarget?: string
  requestTargetIsAmbiguous?: boolean
  rawHeaders?: string[]
}

export type FilterRequestCallback = (request: Request, info?: RequestInfo) => Promise<RequestDecision>
export type MutateForwardedHeaders = (headers: IncomingHttpHeaders, destHost: string) => void

interface Callbacks {
  filterRequest?: FilterRequestCallback
  ruleCallbacks?: RuleCallbacks
}

const isStrings = (list: unknown): boolean => Array.isArray(list) && list.every(item => typeof item === 'string')

/** Decides on the requests of one sandbox. */
export class Reviewer {
  readonly #bodies = new Map<number, (request: HttpRequest) => void>()
  readonly #observers = new Map<number, NonNullable<RequestDecision['onResponse']>>()

  constructor(
    readonly link: Link,
    readonly callbacks: () => Callbacks,
  ) {}

  async hear(message: Message): Promise<void> {
    if (message.type === 'responded') {
      const observer = this.#observers.get(message.id)
      this.#observers.delete(message.id)
      await (async () => observer?.(message.status, Object.fromEntries(message.headers)))().catch(() => {})
    } else if (message.type === 'review' && message.request && this.#bodies.has(message.id)) {
      this.#bodies.get(message.id)?.(message.request)
      this.#bodies.delete(message.id)
    } else if (message.type === 'review') {
      let withBody: Promise<HttpRequest> | undefined
      const body = () =>
        (withBody ??= new Promise(resolve => {
          this.#bodies.set(message.id, resolve)
          this.link.send({ type: 'decide', id: message.id, decision: { action: 'body' } })
        }))
      const decision = await this.#decide(message, body).catch(() => ({ action: 'fail' }))
      await withBody
      this.link.send({ type: 'decide', id: message.id, decision })
    }
  }

  async #decide({ id, purpose, host, port, request: head }: Review, body: () => Promise<HttpRequest>): Promise<object> {
    const { filterRequest, ruleCallbacks } = this.callbacks()
    const request = head && webRequest(head, body)
    if (purpose.kind === 'ask') {
      const rules = purpose.entry ? [{ reason: purpose.reason ?? undefined, yesLasts: purpose.yesLasts ?? undefined, unless: [] }] : []
      const method = head?.isWrite && ['GET', 'HEAD'].includes(head.method) ? 'POST' : head?.method
      const details = request && { request, method, path: decodedPath(new URL(request.url)) }
      const answer = await ruleCallbacks?.ask?.({ about: purpose.about, host, port, rules, ...details } as RuleQuestion)
      return answer === true ? { action: 'allow' } : { action: 'deny', reason: typeof answer === 'string' ? answer : undefined }
    }
    if (!head || !request) return { action: 'fail' }
    if (purpose.kind === 'condition') {
      const holds = await ruleCallbacks?.holds?.(purpose.when, request)
      return { action: holds === true ? 'allow' : holds === false ? 'deny' : 'fail' }
    }
    const decision = await filterRequest!(request, {
      scheme: head.scheme,
      sni: head.serverName ?? undefined,
      target: { host, port },
      requestTarget: head.target,
      normalizedRequestTarget: head.normalizedTarget,
      requestTargetIsAmbiguous: head.isAmbiguous,
      rawHeaders: head.headers.flat(),
      unshownBody: head.hasBody && !request.body ? async () => (await body()).body !== '' : undefined,
    })
    const { action, reason = 'denied by sandbox policy', status = 403, removeHeaders = [], setHeaders = [], onResponse } = decision
    if (action === 'deny') return { action, reason: String(reason), status: Number.isInteger(status) && status >= 400 && status < 600 ? status : 403 }
    const isSound = isStrings(removeHeaders) && setHeaders.every(pair => isStrings(pair) && pair.length === 2)
    if (action !== 'allow' || !isSound) return { action: 'fail' }
    if (onResponse) this.#observers.set(id, onResponse)
    return { action, removeHeaders, setHeaders, observe: Boolean(onResponse) }
  }
}

/** Its body is fetched only if it is read. */
function webRequest(head: HttpRequest, body: () => Promise<HttpRequest>): Request {
  const pull = async (stream: ReadableStreamDefaultController<Uint8Array>) => {
    const held = await body()
    if (!held.isWhole) return stream.error(new RangeError('a callback can read the body of a request of up to 8 MiB'))
    stream.enqueue(Buffer.from(held.body ?? '', 'base64'))
    stream.close()
  }
  const isShown = head.hasBody && !['GET', 'HEAD', 'OPTIONS'].includes(head.method)
  const stream = isShown ? new ReadableStream({ pull }, { highWaterMark: 0 }) : undefined
  return new Request(head.origin + head.target, { method: head.method, headers: head.headers, body: stream, duplex: 'half' } as RequestInit)
}
