//! Deciding whether a request is to be signed again for AWS, and finding the hash of its body.

use config_translator::policy::Rule;
use hyper::body::Body as _;
use hyper::http::request::Parts;

use super::Session;
use super::body::RequestBody;
use super::target::Target;
use crate::credentials::aws::{Plan, Signing, sha256_hex};
use crate::failure::Failure;
use crate::permit::ConnectionPermit;

const MAX_HASHED: u32 = 64 << 20;
const TOO_LARGE: &str = "The proxy signs a body of at most 64 MiB, unless the request gives its hash in x-amz-content-sha256";

impl Session {
    /// Gives the key and the payload's hash, for a request that a masked AWS key has signed.
    pub(super) async fn plan_signing(
        &self,
        permit: &ConnectionPermit,
        target: &Target,
        head: &Parts,
        body: &mut RequestBody,
    ) -> Result<Option<(Signing, String)>, Failure> {
        let (gate, secrets) = (self.client.gate(), &self.client.member.secrets);
        let refuse = |key, why: &str| {
            let mut refusal = permit.refuse(&Rule::bare(key));
            refusal.message += &format!("\n{why}");
            refusal
        };
        let secure = target.place.tls_name.is_some();
        let signing = match secrets.plan_aws(head, &target.hosts(), target.place.port, secure) {
            None => return Ok(None),
            Some(Plan::Sign(signing)) => signing,
            Some(Plan::Unsignable(kind)) if gate.policy().passes_unsignable(kind.choice) => {
                return Ok(None);
            }
            Some(Plan::Unsignable(kind)) => return Err(refuse(kind.key, kind.why)),
        };
        // The body is sent unchanged, so the client's hash of it holds.
        if let Some(stated) = signing.stated_payload.clone() {
            return Ok(Some((signing, stated)));
        }
        if body.size_hint().lower() <= MAX_HASHED.into()
            && let (bytes, true) = Box::pin(body.hold(MAX_HASHED, &gate.limits)).await?
        {
            return Ok(Some((signing, sha256_hex(&bytes))));
        }
        Err(refuse("credentials.sigv4", TOO_LARGE))
    }
}
