//! The certificate authority with which the proxy answers for the hosts whose TLS it opens.

use anyhow::{Context, Result, anyhow};
use config_translator::policy::network::HostName;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SerialNumber, SignatureAlgorithm,
};
use rustls::SignatureScheme;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use srt_sys::random::random_hex;
use time::{Duration, OffsetDateTime};

/// A CA with its key, and the roots by which real servers are verified. Each is PEM.
#[derive(Serialize, Deserialize)]
pub struct Authority {
    pub(super) certificate: String,
    key: String,
    pub roots: String,
}

impl Authority {
    /// Makes a CA that lives as long as the sandbox.
    pub(super) fn generate(roots: String) -> Result<Self> {
        let mut params = params(Vec::new(), "srt-runtime sandbox CA", Duration::days(3650))?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        Ok(Self {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            roots,
        })
    }

    /// Takes the user's CA, if it can sign.
    pub(crate) fn given(certificate: String, key: String, roots: String) -> Result<Self> {
        let authority = Self {
            certificate,
            key,
            roots,
        };
        authority.signer()?;
        Ok(authority)
    }

    pub fn signer(&self) -> Result<Signer> {
        let chain = CertificateDer::pem_slice_iter(self.certificate.as_bytes());
        let chain = chain.collect::<Result<Vec<_>, _>>()?;
        let own = chain
            .first()
            .context("caCertPath holds no PEM certificate")?;
        // The parser's error could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())
            .map_err(|_| anyhow!("caKeyPath holds no unencrypted PEM key"))?;
        let key = any_supported_type(&key).context("caKeyPath")?;
        let pair = CertifiedKey::new(vec![own.clone()], key);
        (pair.keys_match()).context("caKeyPath is not the key of caCertPath")?;
        let issuer = Issuer::from_ca_cert_der(own, CaKey::new(&*pair.key)?)?;
        Ok(Signer {
            issuer,
            chain,
            host_key: KeyPair::generate()?,
        })
    }
}

/// Makes certificates for hosts. They share one key, which never leaves the proxy.
pub struct Signer {
    issuer: Issuer<'static, CaKey>,
    chain: Vec<CertificateDer<'static>>,
    host_key: KeyPair,
}

impl Signer {
    pub fn sign(
        &self,
        host: &HostName,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let name = host.to_string().replace(['[', ']'], "");
        let mut params = params(vec![name], "srt-runtime sandbox", Duration::days(365))?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 verifies strictly, and demands it.
        params.use_authority_key_identifier_extension = true;
        let own = params.signed_by(&self.host_key, &self.issuer)?;
        let chain = [own.der()].into_iter().chain(&self.chain).cloned();
        let key = PrivateKeyDer::Pkcs8(self.host_key.serialize_der().into());
        Ok((chain.collect(), key))
    }
}

fn params(names: Vec<String>, common_name: &str, life: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    (params.distinguished_name).push(DnType::CommonName, common_name);
    // The default is derived from the key, and browsers refuse two certificates with one serial.
    params.serial_number = Some(SerialNumber::from_slice(&random_hex()?.as_bytes()[..20]));
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - Duration::DAY, now + life);
    Ok(params)
}

/// Lets rcgen sign with a key that rustls read, since rcgen reads only PKCS #8.
struct CaKey {
    signer: Box<dyn rustls::sign::Signer>,
    algorithm: &'static SignatureAlgorithm,
    public: Vec<u8>,
}

impl CaKey {
    fn new(key: &dyn rustls::sign::SigningKey) -> Result<Self> {
        let schemes = [
            (
                SignatureScheme::ECDSA_NISTP256_SHA256,
                &rcgen::PKCS_ECDSA_P256_SHA256,
            ),
            (
                SignatureScheme::ECDSA_NISTP384_SHA384,
                &rcgen::PKCS_ECDSA_P384_SHA384,
            ),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ];
        let usable = schemes.into_iter().find_map(|(scheme, algorithm)| {
            Some(Self {
                signer: key.choose_scheme(&[scheme])?,
                algorithm,
                public: key.public_key()?.to_vec(),
            })
        });
        usable.context("caKeyPath is not an RSA, P-256, P-384 or Ed25519 key")
    }
}

impl rcgen::PublicKeyData for CaKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl rcgen::SigningKey for CaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        (self.signer.sign(message)).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}
