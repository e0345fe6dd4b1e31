//! A new cache starts from the safe parts of the host's.

use integration::hosts::{SERVER, with_internet};
use integration::{Run, Scene, User, each_user, require};
use serde_json::json;

use crate::{presets, under};

const HOST_CACHE: &str =
    "mkdir -p ~/.cargo/registry/cache ~/.cargo/registry/src; cd ~/.cargo/registry
    echo host | tee cache/a cache/secret cache/a.lock src/a ~/key; ln -s ~ cache/link";

#[test]
fn only_files_that_stand_alone_and_are_not_hidden_are_taken() {
    each_user(|scene| {
        scene.start_over(HOST_CACHE);
        presets(
            scene,
            json!({"denyRead": ["~/.cargo/registry/cache/secret"]}),
        );
        let list = "cd ~/.cargo/registry && find . ! -type d";
        assert_eq!(scene.inside(list).ok(), "./cache/a");
        scene.start_over(HOST_CACHE);
        presets(scene, json!({"denyRead": ["~/.cargo"]}));
        assert_eq!(scene.inside(list).ok(), "");
    });
}

#[test]
fn a_sandbox_without_a_guard_shares_no_file_with_the_host() {
    each_user(|scene| {
        scene.start_over(HOST_CACHE);
        presets(scene, json!({}));
        scene.inside("true").ok();
        let append = "cd ~/.cargo/registry/cache; echo more >> a; cat a";
        assert_eq!(under(scene, "listener", append).ok(), "host\nmore");
        assert_eq!(scene.outside("cat ~/.cargo/registry/cache/a").ok(), "host");
    });
}

#[test]
fn npm_installs_offline_from_what_the_host_had_fetched() {
    let scene = &Scene::new(User::Ordinary);
    if !require(scene.outside("command -v npm").code == Some(0), "npm") {
        return;
    }
    with_internet(|net| {
        net.point("packages.test", &[SERVER.into()]);
        scene.write(
            "package/package.json",
            r#"{"name": "a", "version": "1.0.0"}"#,
        );
        scene.outside("tar czf a.tgz package").ok();
        net.publish("a.tgz", std::fs::read(scene.work.join("a.tgz")).unwrap());
        scene.write("package.json", "{}");
        let install =
            "npm install --no-audit --no-update-notifier http://packages.test/files/a.tgz";
        scene
            .outside(&format!("{install} && rm -r node_modules"))
            .ok();
        presets(scene, json!({"allowWrite": ["."]}));
        scene.inside("npm ci --offline --no-audit").ok();
        assert!(scene.has("node_modules/a/package.json"));
    });
}

#[test]
fn cargo_builds_offline_from_what_the_host_had_fetched() {
    // The toolchain is wherever the tests' own is, which another user may not reach.
    if !require(rustix::process::geteuid().is_root(), "root") {
        return;
    }
    let scene = &Scene::new(User::Root);
    with_internet(|net| {
        let manifest = |name| {
            format!("[package]\nname = \"{name}\"\nversion = \"1.0.0\"\nedition = \"2021\"\n")
        };
        scene.write("a-1.0.0/Cargo.toml", manifest("a"));
        scene.write("a-1.0.0/src/lib.rs", "pub const A: u8 = 1;");
        let sum = scene.outside("tar czf a.crate a-1.0.0 && rm -r a-1.0.0 && sha256sum a.crate");
        let entry = json!({"name": "a", "vers": "1.0.0", "deps": [], "features": {}, "cksum": sum.ok()[..64]});
        net.publish("index/1/a", entry.to_string());
        net.publish(
            "index/config.json",
            r#"{"dl": "http://crates.test/files/{crate}.crate"}"#,
        );
        net.publish(
            "a.crate",
            std::fs::read(scene.work.join("a.crate")).unwrap(),
        );
        let registry = "registries.r.index = \"sparse+http://crates.test/files/index/\"";
        scene.write(scene.home.join(".cargo/config.toml"), registry);
        let needs = "[dependencies]\na = { version = \"1\", registry = \"r\" }\n";
        scene.write("Cargo.toml", manifest("b") + needs);
        scene.write("src/lib.rs", "pub use a::A;");
        let cargo = std::path::Path::new(env!("CARGO"));
        let rustc = cargo.with_file_name("rustc");
        scene
            .command(cargo)
            .env("RUSTC", &rustc)
            .arg("fetch")
            .run()
            .ok();
        presets(scene, json!({"allowWrite": ["."]}));
        let mut build = scene.srt();
        build.env("RUSTC", &rustc).arg(cargo);
        let built = build.args(["build", "--offline"]).run();
        assert!(!built.exits(0).stderr.contains("warning"), "{built:#?}");
    });
}
