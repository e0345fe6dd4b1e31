// The refusals of wrapped commands.

const MAX_KEPT = 100

export interface SandboxViolationEvent {
  line: string
  command?: string
  encodedCommand?: string
  timestamp: Date
}

/** Commands are told apart by their first 100 characters. */
export const encodeCommand = (command: string): string => Buffer.from(command.slice(0, 100)).toString('base64')

/** The latest 100 refusals. */
export class SandboxViolationStore {
  #kept: SandboxViolationEvent[] = []
  #total = 0
  readonly #listeners = new Set<(violations: SandboxViolationEvent[]) => void>()

  #set(kept: SandboxViolationEvent[]): void {
    this.#kept = kept
    this.#listeners.forEach(listener => listener(this.getViolations()))
  }

  addViolation(violation: SandboxViolationEvent): void {
    this.#total++
    this.#set([...this.#kept, violation].slice(-MAX_KEPT))
  }

  getViolations(limit?: number): SandboxViolationEvent[] {
    return this.#kept.slice(limit === undefined ? 0 : -limit)
  }

  getCount(): number {
    return this.#kept.length
  }

  getTotalCount(): number {
    return this.#total
  }

  getViolationsForCommand(command: string): SandboxViolationEvent[] {
    return this.#kept.filter(violation => violation.encodedCommand === encodeCommand(command))
  }

  clear(): void {
    this.#set([])
  }

  /** Calls `listener` now and after each change, until the function that it gives is called. */
  subscribe(listener: (violations: SandboxViolationEvent[]) => void): () => void {
    this.#listeners.add(listener)
    listener(this.getViolations())
    return () => void this.#listeners.delete(listener)
  }
}
