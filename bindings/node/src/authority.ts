// Making and checking a CA for `network.tlsTerminate`.

import { X509Certificate, createPrivateKey, generateKeyPairSync, randomBytes } from 'node:crypto'
import type { pki } from 'node-forge'

const DAY = 24 * 3600 * 1000

export interface GeneratedCa {
  certPem: string
  keyPem: string
  cert: pki.Certificate
  key: pki.rsa.PrivateKey
}
export type CaPairValidation = { ok: true; thumbprint: string; notAfter: Date; cert: pki.Certificate; key: pki.rsa.PrivateKey } | { ok: false; reason: string }

// It is slow to load, and few programs need it.
// eslint-disable-next-line @typescript-eslint/no-require-imports
const forge = () => require('node-forge') as typeof import('node-forge')

export function generateCa({ cn = 'srt-runtime CA', validityDays = 825 }: { cn?: string; validityDays?: number } = {}): GeneratedCa {
  const { pki, md } = forge()
  const keyPem = generateKeyPairSync('rsa', { modulusLength: 2048 }).privateKey.export({ type: 'pkcs1', format: 'pem' }).toString()
  const [key, cert] = [pki.privateKeyFromPem(keyPem), pki.createCertificate()]
  cert.publicKey = pki.setRsaPublicKey(key.n, key.e)
  cert.serialNumber = `01${randomBytes(15).toString('hex')}`
  cert.validity = { notBefore: new Date(Date.now() - DAY), notAfter: new Date(Date.now() + validityDays * DAY) }
  cert.setSubject([{ name: 'commonName', value: cn }])
  cert.setIssuer(cert.subject.attributes)
  cert.setExtensions([
    { name: 'basicConstraints', cA: true, critical: true },
    { name: 'keyUsage', keyCertSign: true, cRLSign: true, critical: true },
    { name: 'subjectKeyIdentifier' },
  ])
  cert.sign(key, md.sha256.create())
  return { certPem: pki.certificateToPem(cert), keyPem, cert, key }
}

export const certThumbprint = (certPem: string): string => new X509Certificate(certPem).fingerprint.replaceAll(':', '')

export function validateCaPair(certPem: string, keyPem: string): CaPairValidation {
  try {
    if (!new X509Certificate(certPem).checkPrivateKey(createPrivateKey(keyPem))) return { ok: false, reason: "the key is not the certificate's" }
    const [cert, key] = [forge().pki.certificateFromPem(certPem), forge().pki.privateKeyFromPem(keyPem)]
    return { ok: true, thumbprint: certThumbprint(certPem), notAfter: cert.validity.notAfter, cert, key }
  } catch (error) {
    return { ok: false, reason: String(error) }
  }
}
