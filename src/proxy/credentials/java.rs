//! The trust bundle in the form that Java reads, which is a key store and not PEM.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{Sources, Variables};

pub(super) const STORE: &str = "ca-bundle.jks";
/// Where Debian, Alpine and Arch, then Fedora, then SUSE keep the store that their Java links to.
pub(super) const SYSTEM_STORES: [&str; 3] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
];
/// The same below `JAVA_HOME`, since Java 9 and before it.
const OWN_STORES: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];

pub(super) const OPTIONS: &str = "JAVA_TOOL_OPTIONS";
const PROPERTY: &str = "-Djavax.net.ssl.trustStore=";
/// The password of every store that comes with Java. It only keys a checksum.
const PASSWORD: &str = "changeit";

/// A store of the certificates in `bundle`, and of those that Java trusted without it.
pub(super) fn store(sources: &Sources<'_>, variables: &Variables, bundle: &str) -> Vec<u8> {
    let home = variables.get(OsStr::new("JAVA_HOME")).map(Path::new);
    let own = home
        .into_iter()
        .flat_map(|home| OWN_STORES.map(|store| home.join(store)));
    let paths = own.chain(SYSTEM_STORES.map(PathBuf::from));
    let earlier: Vec<_> = paths.flat_map(|path| (sources.read)(&path)).collect();
    let ours: Vec<_> = CertificateDer::pem_slice_iter(bundle.as_bytes())
        .flatten()
        .collect();
    // Java gives up on a whole store if one entry is no certificate.
    let ours = ours
        .iter()
        .map(|der| &der[..])
        .filter(|der| is_certificate(der));
    let earlier = earlier.iter().flat_map(|store| certificates_in(store));
    encode(&ours.chain(earlier).collect())
}

/// Names the store to every JVM, unless the caller has named another. That of a sandbox around this
/// one does not count, and the last option wins.
pub(super) fn point_at(variables: &mut Variables, store: &Path) {
    let options = variables.entry(OPTIONS.into()).or_default();
    let (text, store) = (options.to_string_lossy(), store.to_string_lossy());
    let is_named = text.trim_end_matches('"').ends_with(&*store);
    if is_named || (text.contains(PROPERTY) && !text.contains(STORE)) {
        return;
    }
    let gap = if text.is_empty() { "" } else { " " };
    let quote = if store.contains([' ', '\'']) {
        "\""
    } else {
        ""
    };
    options.push(format!("{gap}{PROPERTY}{quote}{store}{quote}"));
}

/// The options among `variables`, made to name the store in `folder`.
pub fn java_options(variables: &[(OsString, OsString)], folder: &Path) -> (OsString, OsString) {
    let mut variables = variables.iter().cloned().collect();
    point_at(&mut variables, &folder.join(STORE));
    variables
        .remove_entry(OsStr::new(OPTIONS))
        .unwrap_or_default()
}

/// Both JKS and the PKCS #12 that comes with Java hold each certificate as plain DER: a sequence
/// whose length takes two bytes.
fn certificates_in(store: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memmem::find_iter(store, &[0x30, 0x82]).filter_map(|at| {
        let length = u16::from_be_bytes(*store[at + 2..].first_chunk()?);
        let der = store.get(at..at + 4 + usize::from(length))?;
        is_certificate(der).then_some(der)
    })
}

fn is_certificate(der: &[u8]) -> bool {
    RootCertStore::empty().add(der.into()).is_ok()
}

/// Writes JKS, as OpenJDK's `sun.security.provider.JavaKeyStore` describes it. Every version of Java
/// reads it without a password.
fn encode(certificates: &BTreeSet<&[u8]>) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED: [u8; 4] = [0, 0, 0, 2];
    const MADE_AT: [u8; 8] = [0; 8];
    let number = |value: usize, width: usize| (value as u64).to_be_bytes()[8 - width..].to_vec();
    let sized = |bytes: &[u8], width| [&number(bytes.len(), width), bytes].concat();
    let mut store = [&MAGIC_AND_VERSION[..], &number(certificates.len(), 4)].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED);
        store.extend(sized(format!("srt-{index}").as_bytes(), 2));
        store.extend(MADE_AT);
        store.extend(sized(b"X.509", 2));
        store.extend(sized(certificate, 4));
    }
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for unit in PASSWORD.encode_utf16() {
        checksum.update(&unit.to_be_bytes());
    }
    checksum.update(b"Mighty Aphrodite");
    checksum.update(&store);
    store.extend(checksum.finish().as_ref());
    store
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_options_and_own_store_are_kept() {
        let options = |before: &str, store: &str| {
            let mut variables = Variables::from([(OPTIONS.into(), before.into())]);
            point_at(&mut variables, &Path::new(store).join(STORE));
            variables[OsStr::new(OPTIONS)].to_str().unwrap().to_owned()
        };
        let (ours, theirs) = (format!("{PROPERTY}/a/{STORE}"), format!("{PROPERTY}mine"));
        assert_eq!(options("-Xmx1g", "/a"), format!("-Xmx1g {ours}"));
        assert_eq!(options(&theirs, "/a"), theirs);
        let nested = format!(r#"{ours} {PROPERTY}"/b c/{STORE}""#);
        assert_eq!(options(&ours, "/b c"), nested);
    }
}
