//! Each thing that the profile shuts, beside the setting or the neighbour that stays open.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::Place;

fn files(rules: Value) -> Value {
    let mut settings = json!({"filesystem": rules});
    settings["filesystem"]["allowWrite"] = json!(["."]);
    settings
}

#[test]
fn a_parent_of_a_denied_path_cannot_be_moved_but_its_siblings_can() {
    let place = Place::new("work");
    let seatbelt = place.seatbelt(files(
        json!({"denyRead": ["a/b/key", "e/*/key"], "denyWrite": ["c/lock"]}),
    ));
    let moves = |path| seatbelt.on("file-write-unlink", &place.work.join(path), "DIRECTORY");
    for pinned in [
        "", "a", "a/b", "a/b/key", "c", "c/lock", "e", "e/any", ".git", ".claude", "sub/.git",
    ] {
        let path: std::path::PathBuf = place.work.join(pinned).components().collect();
        assert!(
            !seatbelt.on("file-write-unlink", &path, "DIRECTORY"),
            "{pinned}"
        );
    }
    for free in ["a/other", "a/b/other", "c/other", "d", "e/any/other"] {
        assert!(moves(free), "{free}");
    }
}

#[test]
fn protected_names_and_new_denied_files_are_refused_in_any_case() {
    let place = Place::new("work");
    let seatbelt = place.seatbelt(files(json!({"denyWrite": [".env", "**/*.pem"]})));
    let makes = |path| seatbelt.on_file("file-write-create", &place.work.join(path));
    for name in [
        ".BashRC",
        ".baſhrc",
        "x/y/z/.VSCode/tasks.json",
        ".GIT/Hooks/pre-commit",
        ".git/conﬁg",
        ".git/modules/m/config",
        ".Claude/Settings.local.json",
        ".ENV",
        "a/b.PEM",
    ] {
        assert!(!makes(name), "{name}");
    }
    for name in [
        "bashrc",
        ".git/index",
        ".git/refs/heads/config",
        ".claude/notes.md",
        ".envrc",
    ] {
        assert!(makes(name), "{name}");
    }
}

#[test]
fn a_setting_lifts_only_the_name_that_it_lists() {
    let place = Place::new("work");
    let lifted =
        json!({"allowGitConfig": true, "unprotect": [".vscode", ".claude/settings.local.json"]});
    let seatbelt = place.seatbelt(files(lifted));
    let writes = |path| seatbelt.on_file("file-write-data", &place.work.join(path));
    assert!(
        [".git/config", ".vscode/a", ".claude/settings.local.json"]
            .into_iter()
            .all(writes)
    );
    assert!(
        ![".git/hooks/a", ".idea/a", ".claude/settings.json"]
            .into_iter()
            .any(writes)
    );
}

#[test]
fn a_protected_or_denied_symlink_protects_its_target() {
    let place = Place::new("work");
    std::os::unix::fs::symlink("work/dotfiles/rc", place.home.join(".zshrc")).unwrap();
    std::os::unix::fs::symlink("real", place.work.join("link")).unwrap();
    let seatbelt = place.seatbelt(files(json!({"denyWrite": ["link"]})));
    let changes = |path| seatbelt.on_file("file-write-unlink", &place.work.join(path));
    assert!(
        !["dotfiles/rc", "dotfiles", "real", "link"]
            .into_iter()
            .any(changes)
    );
    assert!(changes("dotfiles/other"));
}

#[test]
fn a_bare_repository_that_is_a_write_root_keeps_its_hooks() {
    let place = Place::new("repo.git");
    for part in ["objects", "refs", "HEAD"] {
        fs::create_dir(place.work.join(part)).unwrap();
    }
    let seatbelt = place.seatbelt(files(json!({})));
    assert!(!seatbelt.on_file("file-write-create", &place.work.join("hooks/update")));
    assert!(seatbelt.on_file("file-write-create", &place.work.join("refs/main")));
}

#[test]
fn a_run_has_its_own_temporary_folder_and_sees_no_other_runs() {
    let mut place = Place::new("work");
    place.run.hidden.push(place.home.join("token"));
    let seatbelt = place.seatbelt(json!({"filesystem": {"allowWrite": [place.base]}}));
    let may = |operation, path: &str| seatbelt.on_file(operation, &place.base.join(path));
    assert!(may("file-write-create", "srt-run-own/tmp/.git/config"));
    assert!(
        may("file-read-data", "srt-run-own/ca.pem")
            && !may("file-write-data", "srt-run-own/ca.pem")
    );
    assert!(
        !may("file-read-data", "srt-run-other/tmp/a") && !may("file-write-create", "srt-run-other")
    );
    assert!(!may("file-read-data", "home/token") && may("file-read-data", "home/other"));
}

#[test]
fn with_the_root_hidden_programs_can_still_start() {
    let place = Place::new("work");
    let seatbelt =
        place.seatbelt(json!({"filesystem": {"denyRead": ["/"], "allowRead": ["/opt/tool"]}}));
    assert!(seatbelt.on("file-read-data", Path::new("/"), "DIRECTORY"));
    assert!(seatbelt.on("file-read-metadata", Path::new("/opt"), "DIRECTORY"));
    assert!(!seatbelt.on("file-read-data", Path::new("/opt"), "DIRECTORY"));
    for path in [
        Path::new("/opt/tool/a"),
        Path::new("/dev/null"),
        &place.run.folder.join("ca.pem"),
    ] {
        assert!(seatbelt.on_file("file-read-data", path), "{path:?}");
    }
    assert!(!seatbelt.on_file("file-read-data", Path::new("/etc/hosts")));
}

#[test]
fn each_way_out_is_shut_until_its_setting_opens_it() {
    let place = Place::new("work");
    let network = |key: &str, value: Value| json!({"network": {key: value}});
    let cases = [
        (
            network("allowLocalPorts", json!([5432])),
            "network-outbound",
            ("remote", "localhost:5432"),
        ),
        (
            network("allowLocalBinding", json!(true)),
            "network-outbound",
            ("remote", "localhost:80"),
        ),
        (
            network("allowLocalBinding", json!(true)),
            "network-bind",
            ("local", "localhost:80"),
        ),
        (
            network("allowUnixSockets", json!(["/opt/s"])),
            "network-outbound",
            ("path", "/opt/s"),
        ),
        (
            network("allowUnixSockets", json!(["/opt/s"])),
            "system-socket",
            ("socket-domain", "AF_UNIX"),
        ),
        (
            network("allowAllUnixSockets", json!(true)),
            "network-outbound",
            ("path", "/opt/any"),
        ),
        (
            network("allowMachLookup", json!(["a.b"])),
            "mach-lookup",
            ("global-name", "a.b"),
        ),
        (
            network("allowMachLookup", json!(["a.*"])),
            "mach-lookup",
            ("global-name", "a.c"),
        ),
        (json!({"allowPty": true}), "pseudo-tty", ("", "")),
        (
            json!({"allowPty": true}),
            "file-write-data",
            ("path", "/dev/ttys004"),
        ),
        (
            json!({"allowAppleEvents": true}),
            "appleevent-send",
            ("", ""),
        ),
        (json!({"allowAppleEvents": true}), "lsopen", ("", "")),
        (
            json!({"enableWeakerNetworkIsolation": true}),
            "mach-lookup",
            ("global-name", "com.apple.trustd.agent"),
        ),
    ];
    let lenient = json!({"default": "allow", "network": {"default": "deny"}});
    let (strict, lenient) = (place.seatbelt(json!({})), place.seatbelt(lenient));
    for (settings, operation, fact) in cases {
        assert!(!strict.allows(operation, &[fact]), "{operation} {fact:?}");
        if !matches!(operation, "pseudo-tty" | "system-socket") {
            assert!(!lenient.allows(operation, &[fact]), "{operation} {fact:?}");
        }
        assert!(
            place.seatbelt(settings).allows(operation, &[fact]),
            "{operation} {fact:?}"
        );
    }
}

#[test]
fn no_setting_opens_another_host_or_the_terminals_input() {
    let place = Place::new("work");
    let seatbelt = place.seatbelt(json!({
        "default": "allow", "allowPty": true, "filesystem": {"denyRead": ["/opt/hidden"]},
        "network": {"default": "deny", "allowedDomains": ["*"], "allowLocalBinding": true, "allowAllUnixSockets": true},
    }));
    let dials = |remote| {
        seatbelt.allows(
            "network-outbound",
            &[("remote", remote), ("local", "localhost:0")],
        )
    };
    assert!(dials("localhost:4000") && !dials("192.0.2.1:4000"));
    let controls = |command| {
        seatbelt.allows(
            "file-ioctl",
            &[("path", "/dev/tty"), ("ioctl-command", command)],
        )
    };
    assert!(controls("1074295912") && !controls(&0x8001_7472_u32.to_string()));
    let fcntl = |command| seatbelt.allows("system-fcntl", &[("fcntl-command", command)]);
    assert!(fcntl("3") && !fcntl("80") && !fcntl("110"));
    assert!(!seatbelt.allows("network-outbound", &[("path", "/opt/hidden/s")]));
    assert!(
        !seatbelt.allows("signal", &[]) && seatbelt.allows("signal", &[("target", "same-sandbox")])
    );
}

#[test]
fn what_seatbelt_cannot_enforce_is_refused_by_its_key() {
    let place = Place::new("work");
    assert!(
        place
            .translate(&json!({"resources": {"timeout": 1}}))
            .is_ok()
    );
    let reopening = |count: usize| {
        let patterns = Vec::from_iter((0..count).map(|n| format!("/hidden/*.{n}")));
        json!({"filesystem": {"denyRead": ["/hidden"], "allowRead": patterns}})
    };
    assert!(place.translate(&reopening(100)).is_ok());
    let many: Vec<_> = (0..4000)
        .map(|n| format!("/{n}/{}", "x".repeat(150)))
        .collect();
    for (settings, cause) in [
        (json!({"resources": {"memory": "1G"}}), "resources.memory"),
        (json!({"resources": {"pids": 9}}), "resources.pids"),
        (json!({"network": {"publish": [80]}}), "network.publish"),
        (
            json!({"filesystem": {"denyRead": ["/x".repeat(600)]}}),
            "1024 bytes",
        ),
        (json!({"filesystem": {"denyRead": many}}), "512 KiB"),
        (reopening(20_000), "filesystem.allowRead"),
    ] {
        let error = place.translate(&settings).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn each_protected_name_holds_where_the_policy_says() {
    let place = Place::new("work");
    std::os::unix::fs::symlink("../moved", place.home.join(".config")).unwrap();
    let roots = json!([".", "~", "~/.cache/tool", place.base.join("moved")]);
    let lifted = json!(["~/.claude/skills", ".zed"]);
    let settings = json!({"filesystem": {"allowWrite": roots, "unprotect": lifted}});
    let (policy, profile) = place.translate(&settings).unwrap();
    let seatbelt = crate::Evaluator::new(&profile);
    let mut seen = [0; 2];
    for name in config_translator::policy::files::protected_names() {
        for folder in ["work", "", ".cache/tool", ".cache/tool/package"] {
            let path = place.home.join(folder).join(name.path().replace('*', "x"));
            let path = config_translator::policy::files::resolve(&path).path;
            let allowed = policy.files.may_write(&path).allowed;
            assert_eq!(
                seatbelt.on_file("file-write-data", &path),
                allowed,
                "{path:?}"
            );
            seen[usize::from(allowed)] += 1;
        }
    }
    assert!(seen.iter().all(|count| *count > 300), "{seen:?}");
    let makes = |path| seatbelt.on("file-write-create", &place.home.join(path), "DIRECTORY");
    assert!(!makes(".local/share") && !makes("work/.github") && makes(".local/other"));
}

/// A compiled profile may have 65,535 bytes.
#[test]
fn write_roots_share_the_expressions_for_the_names() {
    let place = Place::new("work");
    let size = |settings: Value| place.translate(&settings).unwrap().1.len();
    let mut roots = vec![".".to_owned(), "~".to_owned()];
    let few = size(json!({"filesystem": {"allowWrite": roots}}));
    roots.extend((0..20).map(|number| format!("~/.cache/tool-{number}")));
    let many = size(json!({"filesystem": {"allowWrite": roots}}));
    assert!(few < 32 << 10 && many < few + (8 << 10), "{few} {many}");
}
