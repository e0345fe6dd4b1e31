//! `init`, `check`, `explain`, `bundle`, `seatbelt`, `schema`, `completions` and `man`.

use integration::{Outcome, Run, Scene, User, each_user};
use serde_json::{Value, json};

pub fn tool(scene: &Scene, verb: &str, words: &[&str]) -> Outcome {
    let mut command = scene.runtime();
    command
        .args([verb, "--settings"])
        .arg(&scene.settings)
        .args(words)
        .run()
}

fn checked(scene: &Scene) -> Value {
    serde_json::from_str(tool(scene, "check", &[]).ok()).unwrap()
}

#[test]
fn init_finds_the_projects_tools_hides_credentials_and_overwrites_nothing() {
    each_user(|scene| {
        scene.write("package.json", "{}");
        scene.write(scene.home.join(".ssh/id"), "key");
        scene
            .runtime()
            .arg("init")
            .run()
            .exits(0)
            .says(".srt-settings.json");
        let written = scene.read(".srt-settings.json");
        assert!(written.contains(r#""presets": ["npm"]"#) && written.starts_with("//"));
        let under_it =
            |script| scene.outside(&format!("srt -s .srt-settings.json sh -c '{script}'"));
        under_it("cat package.json > copy").ok();
        under_it("cat ~/.ssh/id").fails();
        under_it("echo {} > .srt-settings.json").fails();
        scene
            .runtime()
            .arg("init")
            .run()
            .exits(2)
            .says("exists already");
        assert_eq!(scene.read(".srt-settings.json"), written);
    });
}

#[test]
fn a_preset_opens_its_cache_before_it_exists_and_no_more() {
    each_user(|scene| {
        let script =
            r#"at=${MAVEN_OPTS#*=}; at=${at:-~/.m2/repository}; mkdir -p $at/a && touch $at/a/b"#;
        scene.inside(script).fails();
        scene.set(json!({"presets": ["maven"]}));
        scene.inside(script).ok();
        scene.inside("touch ~/.m2/settings.xml").fails();
    });
}

#[test]
fn check_prints_settings_that_mean_the_same_and_no_password() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({
        "presets": ["cargo"],
        "filesystem": {"allowed_paths": ["out"], "denyWrite": ["**/*.lock", {"path": "a[1]", "literal": true}]},
    }));
    let effective = checked(&scene);
    let holds = |list: &Value, entry: Value| list.as_array().unwrap().contains(&entry);
    let files = &effective["filesystem"];
    assert!(holds(
        &effective["network"]["allowedDomains"],
        json!("index.crates.io")
    ));
    assert_eq!(effective["presets"], json!(["cargo"]));
    assert!(holds(&files["allowWrite"], json!(scene.work.join("out"))));
    assert!(holds(
        &files["denyWrite"],
        json!(scene.work.join("**/*.lock"))
    ));
    assert!(holds(
        &files["denyWrite"],
        json!({"path": scene.work.join("a[1]"), "literal": true})
    ));
    assert_eq!(checked(scene.set(effective.clone())), effective);

    scene.set(json!({"network": {"parentProxy": {"http": "http://me:hunter2@proxy.test:3128"}}}));
    assert_eq!(
        checked(&scene)["network"]["parentProxy"]["http"],
        "http://***@proxy.test:3128"
    );
}

#[test]
fn check_names_the_file_and_the_key_of_a_fault() {
    let scene = Scene::new(User::Ordinary);
    for (settings, cause) in [
        (
            json!({"network": {"allowedDomain": []}}),
            "did you mean \"allowedDomains\"",
        ),
        (
            json!({"network": {"allowedDomains": ["a b"]}}),
            "network.allowedDomains: \"a b\"",
        ),
        (
            json!({"filesystem": {"unprotect": ["x"]}}),
            "filesystem.unprotect",
        ),
    ] {
        let outcome = tool(scene.set(settings), "check", &[]);
        assert_eq!(
            outcome.exits(2).says("settings.json:").says(cause).stdout,
            ""
        );
    }
    scene
        .runtime()
        .args(["check", "-s", "/dev/zero"])
        .run()
        .exits(2)
        .says("at most 4 MiB");
}

#[test]
fn explain_gives_the_verdict_that_the_sandbox_enforces() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["*.lock"], "denyRead": ["~/keys"]}}));
        scene.write(scene.home.join("keys/id"), "key");
        scene.write("plain", "");
        scene.outside("ln -s ~/keys link").ok();
        for (act, target, code, rule) in [
            ("read", "plain", 0, "filesystem.denyRead"),
            ("read", "link/id", 1, "filesystem.denyRead: ~/keys"),
            ("write", "new", 0, "filesystem.allowWrite: ."),
            ("write", "a.lock", 1, "filesystem.denyWrite: *.lock"),
            ("write", ".bashrc", 1, "protected name: .bashrc"),
            ("write", "~/new", 1, "no entry of filesystem.allowWrite"),
            ("write", "../settings.json", 1, "settings file"),
        ] {
            let outcome = tool(scene, "explain", &[act, target]);
            assert!(outcome.exits(code).stdout.contains(rule), "{outcome:?}");
            let program = if act == "read" { "cat" } else { "tee -a" };
            scene.inside(&format!("{program} {target}")).exits(code);
        }
    });
}

#[test]
fn explain_and_a_bundle_protect_what_a_later_run_would_go_by() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({"filesystem": {"allowWrite": ["~"]}}));
    scene.mkdir("../home/.config/srt-runtime");
    let steering = i32::from(cfg!(target_os = "linux"));
    for (target, code) in [
        ("~/other", 0),
        ("~/.srt-settings.json", 1),
        ("~/.config/srt-runtime/config.json", steering),
    ] {
        let script = format!("touch {target}");
        tool(&scene, "explain", &["write", target]).exits(code);
        scene.inside(&script).exits(code);
        tool(&scene, "bundle", &["-o", "b", "--", "sh", "-c", &script]).ok();
        scene.runtime().args(["run", "b"]).run().exits(code);
    }
}

#[test]
fn a_fix_that_explain_offers_does_allow_the_act() {
    let scene = Scene::new(User::Ordinary);
    let rules = json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["*.lock"], "denyRead": ["keys"]},
        "network": {"allowedDomains": ["*"], "deniedDomains": ["a.test"]}});
    for (act, target) in [
        ("write", "~/a"),
        ("write", "a.lock"),
        ("write", "keys/a"),
        ("read", "keys/a"),
        ("write", ".vscode/a"),
        ("write", ".claude/settings.local.json"),
        ("write", ".git/hooks/a"),
        ("write", ".git/config"),
        ("connect", "a.test:80"),
        ("connect", "localhost:80"),
        ("connect", "/opt/s"),
    ] {
        let refused = tool(scene.set(rules.clone()), "explain", &[act, target]);
        let (_, fix) = refused.exits(1).stdout.split_once("to allow it: ").unwrap();
        let words: Vec<_> = fix.split_whitespace().collect();
        let (key, value) = if words[0] == "set" {
            (words[1], words[3])
        } else {
            (words[3], words[1])
        };
        let ((section, key), value) = (
            key.split_once('.').unwrap(),
            serde_json::from_str(value).unwrap(),
        );
        let mut fixed = rules.clone();
        let slot = &mut fixed[section][key];
        match (words[0], slot.as_array_mut()) {
            ("remove", Some(list)) => list.retain(|entry| *entry != value),
            ("add", Some(list)) => list.push(value),
            ("add", None) => *slot = json!([value]),
            _ => *slot = value,
        }
        tool(scene.set(fixed), "explain", &[act, target]).ok();
    }
    let hopeless = tool(&scene, "explain", &["write", "/dev/absent"]);
    assert!(!hopeless.exits(1).stdout.contains("to allow it"));
}

#[test]
fn explain_takes_a_host_a_url_or_a_socket() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({"network": {
        "allowedDomains": ["*.a.test:443"],
        "deniedDomains": ["up.a.test"],
        "deniedDomainReasons": {"up.a.test": "no uploads"},
        "allowUnixSockets": ["/opt/db.sock"],
    }}));
    for (target, code, shown) in [
        ("WWW.a.test:443", 0, "*.a.test:443"),
        ("https://me@www.a.test/x", 0, "www.a.test:443"),
        ("www.a.test", 0, "allowed"),
        (
            "http://www.a.test",
            1,
            "add \"www.a.test:80\" to network.allowedDomains",
        ),
        ("up.a.test:443", 1, "reason: no uploads"),
        ("/opt/db.sock", 0, "network.allowUnixSockets"),
        ("/opt/other.sock", 1, "denied"),
        ("a b", 2, ""),
    ] {
        let outcome = tool(&scene, "explain", &["connect", target]);
        assert!(outcome.exits(code).stdout.contains(shown), "{outcome:?}");
    }
}

#[test]
fn a_bundle_is_private_holds_no_withheld_value_and_cannot_rewrite_itself() {
    each_user(|scene| {
        scene.set(
            json!({"filesystem": {"allowWrite": [".."]}, "environment": {"deny": ["HIDDEN"]}}),
        );
        let script = "for file in other b/config.json ../settings.json; do echo >> $file && echo $file; done; echo $SHOWN";
        let mut bundle = scene.runtime();
        bundle.args([
            "bundle",
            "-s",
            "../settings.json",
            "-o",
            "b",
            "--",
            "sh",
            "-c",
            script,
        ]);
        bundle.env("HIDDEN", "hunter2").env("SHOWN", "a").run().ok();
        assert!(
            scene
                .outside("ls -l b/config.json")
                .ok()
                .starts_with("-rw-------")
        );
        assert!(!scene.read("b/config.json").contains("hunter2"));
        assert_eq!(scene.runtime().args(["run", "b"]).run().ok(), "other\na");

        scene.set(json!({"network": {"parentProxy": {"http": "http://me:hunter2@proxy.test"}}}));
        bundle.run().exits(2).says("would store its password");
    });
}

#[test]
fn the_profile_schema_completions_and_pages_are_printed_on_any_system() {
    let scene = Scene::new(User::Ordinary);
    let profile = tool(&scene, "seatbelt", &[]);
    assert!(profile.ok().starts_with("(version 1)\n(deny default"));
    assert!(
        profile
            .ok()
            .contains(&format!("(subpath {:?})", scene.work))
    );

    let schema: Value = serde_json::from_str(scene.runtime().arg("schema").run().ok()).unwrap();
    assert!(schema["properties"]["network"]["properties"]["allowedDomains"].is_object());

    let complete = r#"eval "$(srt-runtime completions bash)"; complete -p srt-runtime
        COMP_WORDS=(srt --vio) COMP_CWORD=1; _srt srt --vio srt; echo "$COMPREPLY""#;
    assert!(
        scene
            .command("bash")
            .args(["-c", complete])
            .run()
            .ok()
            .ends_with("\n--violations")
    );

    scene.runtime().args(["man", "pages"]).run().ok();
    assert!(scene.read("pages/srt.1").contains(r"\-\-control\-fd"));
    assert!(scene.has("pages/srt-runtime.1") && scene.has("pages/srt-runtime-learn.1"));
}
