//! How each kind of sandbox gets the project's caches.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use config_translator::oci;
use config_translator::policy::caches::{CacheContext, open_in_place};
use config_translator::policy::files::resolve;
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use oci_spec::runtime::Spec;
use srt_proxy::credentials::Prepared;
use srt_workspace::Provision;

use super::level::Level;

/// Where a host bundle's own mounts leave the caches for those of its rules, which then cover it.
const STAGE: &str = "/dev/srt/caches";

/// Fits the caches to what a sandbox of this `level` can do. Call it before the policy is made.
pub fn suit(level: Level, settings: &mut Settings, context: &mut Context) -> Result<()> {
    match level {
        Level::Full => {}
        Level::Unguarded => Provision::without_guard(context),
        Level::Bare => context.caches.by_variables = true,
        Level::Nested => {
            open_in_place(settings, context)?;
            context.caches = CacheContext::default();
        }
    }
    Ok(())
}

/// Makes the caches. Call it before the mounts are planned.
pub fn provide(policy: &Policy, context: &Context, prepared: &mut Prepared) {
    let caches = Provision {
        files: &policy.files,
        context,
        staged_at: None,
    };
    prepared.warnings.extend(caches.make());
    srt_workspace::point_tools(&policy.files, &mut prepared.environment);
    srt_workspace::pin_pnpm_store(&policy.files, context, &mut prepared.environment);
    prepared.environment.sort();
}

/// [`suit`], for a bundle whose process has `variables`. A container's caches are its own.
pub fn suit_bundle(
    layers: &mut [Settings],
    context: &mut Context,
    variables: &[(OsString, OsString)],
) -> Result<()> {
    if !context.container {
        context.caches = srt_workspace::cache_context(&context.cwd);
    }
    let given = |name: &str| variables.iter().rfind(|(own, _)| own == name);
    (context.caches).read_variables(|name| Some(given(name)?.1.clone()));
    for layer in layers.iter_mut().filter(|_| context.container) {
        open_in_place(layer, context)?;
    }
    Ok(())
}

/// [`provide`], for a bundle.
pub fn provide_to_bundle(policy: &Policy, context: &Context, prepared: &mut Prepared) {
    let caches = Provision {
        files: &policy.files,
        context,
        staged_at: Some(Path::new(STAGE)),
    };
    prepared.warnings.extend(caches.make());
}

/// A host bundle's `spec`, with the caches left where the mounts of its rules will take them from.
pub fn staged(mut spec: Spec, policy: &Policy, context: &Context) -> Spec {
    let is_made = policy.files.caches().any(|cache| cache.source().is_some());
    if let Some(folder) = context.caches.project.as_ref().filter(|_| is_made) {
        let mount = oci::mount("bind", resolve(folder).path, STAGE, "rbind rw nosuid nodev");
        spec.mounts_mut().get_or_insert_default().push(mount);
    }
    spec
}
