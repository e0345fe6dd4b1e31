//! Whom the proxy trusts, and the bundle that makes the workload trust the proxy.

use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use config_translator::settings::TlsTerminate;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::authority::Authority;
use super::{Prepared, Shown, Sources, Variables, java, read_file};

const BUNDLE: &str = "ca-bundle.pem";
const BUNDLE_VARIABLES: [&str; 11] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// Where Debian, Alpine and Arch, then Fedora, then SUSE keep their bundle.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// The roots that this host trusts, as PEM. The variables that choose them are our own, never a
/// container's.
pub fn host_roots() -> String {
    let found = rustls_native_certs::load_native_certs();
    for error in &found.errors {
        tracing::debug!("reading the host's trust store: {error}");
    }
    let extra = env::var_os("NODE_EXTRA_CA_CERTS").and_then(|p| read_file(Path::new(&p)).ok());
    found.certs.iter().map(pem).collect::<String>() + &certificates_in(&extra.unwrap_or_default())
}

/// The files and folders that [`host_roots`] may read.
pub fn host_trust_paths() -> impl Iterator<Item = PathBuf> {
    let named = ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"].map(env::var_os);
    let named = named.into_iter().flatten();
    let usual = [
        "/etc/ssl",
        "/etc/pki",
        "/etc/ca-certificates",
        "/var/lib/ca-certificates",
    ];
    let named = named.flat_map(|list| env::split_paths(&list).collect::<Vec<_>>());
    named.chain(usual.map(PathBuf::from))
}

/// Sets up the CA and the workload's trust in it, if some layer opens TLS.
pub(super) fn arrange(
    sources: &Sources<'_>,
    prepared: &mut Prepared,
    variables: &mut Variables,
) -> Result<()> {
    let layers = sources.layers.iter();
    let sections: Vec<_> = layers.flat_map(|l| &l.network.tls_terminate).collect();
    if sections.is_empty() {
        return Ok(());
    }
    let authority = authority(sources, &sections).context("network.tlsTerminate")?;
    let mut bundle = authority.certificate.clone() + &authority.roots;
    for section in sections {
        let key = section
            .ca_key_path
            .as_deref()
            .map(|key| sources.locate(key));
        prepared.hidden.extend(key.transpose()?);
        for path in &section.extra_ca_cert_paths {
            match (sources.read)(&sources.locate(path)?) {
                Ok(content) => bundle += &certificates_in(&content),
                // One settings file serves machines of which only some have it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => prepared.warnings.push(format!(
                    "network.tlsTerminate.extraCaCertPaths: {path} is left out: {error}"
                )),
            }
        }
    }
    let own = sources.folder.join(BUNDLE);
    variables.extend(BUNDLE_VARIABLES.map(|name| (name.into(), own.clone().into())));
    (prepared.files).extend(show(sources, own, &SYSTEM_BUNDLES, bundle.as_bytes()));
    let (own, store) = (
        sources.folder.join(java::STORE),
        java::store(sources, variables, &bundle),
    );
    java::point_at(variables, &own);
    (prepared.files).extend(show(sources, own, &java::SYSTEM_STORES, &store));
    prepared.secrets.authority = Some(authority);
    Ok(())
}

/// Shows `content` at `own`, and over the first of `usual` that exists. A program that is started
/// with an empty environment looks only there.
fn show(sources: &Sources<'_>, own: PathBuf, usual: &[&str], content: &[u8]) -> Vec<Shown> {
    let mut usual = usual.iter().map(PathBuf::from);
    let usual = usual.find(|path| sources.has_mounts && (sources.read)(path).is_ok());
    let shown = |path| Shown {
        path,
        content: content.to_vec(),
    };
    [own].into_iter().chain(usual).map(shown).collect()
}

fn authority(sources: &Sources<'_>, sections: &[&TlsTerminate]) -> Result<Authority> {
    let read = |key: &str, path: &str| {
        let content = (sources.read)(&sources.locate(path)?);
        content.with_context(|| format!("{key}: cannot read {path}"))
    };
    let mut given = sections.iter();
    match given.find_map(|tls| tls.ca_cert_path.as_ref().zip(tls.ca_key_path.as_ref())) {
        Some((certificate, key)) => Authority::given(
            certificates_in(&read("caCertPath", certificate)?),
            String::from_utf8_lossy(&read("caKeyPath", key)?).into_owned(),
            (sources.roots)(),
        ),
        None => Authority::generate((sources.roots)()),
    }
}

/// The certificates of a PEM file, without the key that may lie between them.
pub fn certificates_in(content: &[u8]) -> String {
    let certificates = CertificateDer::pem_slice_iter(content).map_while(Result::ok);
    certificates.map(|der| pem(&der)).collect()
}

fn pem(certificate: &CertificateDer<'_>) -> String {
    let lines = certificate.chunks(48);
    let lines: String = lines.map(|l| BASE64_STANDARD.encode(l) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
