//! Another thread changes what a call means while the guard looks at it.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use integration::{Scene, each_user};

fn race(scene: &Scene, kind: &str) {
    let outcome = scene.inside(&format!("probe race {kind}"));
    let (allowed, refused) = outcome.ok().split_once(' ').unwrap();
    assert!(
        allowed != "0" && refused != "0",
        "{kind}: the race was never run: {outcome:?}"
    );
}

#[test]
fn rewriting_a_path_or_swapping_a_symlink_makes_no_protected_file() {
    each_user(|scene| {
        for kind in ["open", "device", "symlink"] {
            race(scene, kind);
            assert!(!scene.has(".bashrc"), "{kind}");
        }
    });
}

#[test]
fn rewriting_a_path_changes_no_protected_mode() {
    each_user(|scene| {
        scene.outside("touch .zshrc; chmod 600 .zshrc").ok();
        race(scene, "chmod");
        assert_eq!(scene.outside("stat -c %a .zshrc allowed").ok(), "600\n777");
    });
}

#[test]
fn renaming_a_parent_makes_no_protected_file() {
    each_user(|scene| race(scene, "parent"));
}

#[test]
fn rewriting_a_config_as_it_is_installed_plants_no_key() {
    each_user(|scene| {
        scene.outside("git init -q; : > .git/config").ok();
        race(scene, "config");
        assert_eq!(scene.read(".git/config"), "[user]\nemail = x\n");
    });
}

#[test]
fn rewriting_an_address_reaches_no_socket_of_the_host() {
    each_user(|scene| {
        let path = scene.work.join("hosts");
        let host = UnixListener::bind(&path).unwrap();
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o777)).unwrap();
        race(scene, "connect");
        host.set_nonblocking(true).unwrap();
        assert!(host.accept().is_err());
    });
}
