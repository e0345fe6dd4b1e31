//! Files that have several names.

use integration::{Scene, Talk, each_user};
use serde_json::json;

const LINKED: &str =
    "echo old > ~/store; python3 -c \"import os; os.setxattr('$HOME/store', 'user.a', b'1')\"
    chmod 654 ~/store; touch -d 2001-01-01 ~/store; ln ~/store f";

/// All that a user can see of a file but its inode. Only an old time counts.
fn describe(scene: &Scene, path: &str) -> String {
    let script = format!(
        "python3 -c \"import os, sys; f = sys.argv[1]; s = os.stat(f)
print(open(f).read(), s.st_mode, s.st_uid, s.st_gid, min(s.st_mtime, 1e9), [(a, os.getxattr(f, a)) for a in sorted(os.listxattr(f))])\" {path}; ls -A"
    );
    scene.outside(&script).ok().to_owned()
}

#[test]
fn a_change_to_a_file_linked_from_outside_goes_to_a_faithful_copy() {
    let python = |code: &str| format!("python3 -c \"import os; {code}\"");
    let acts = [
        "echo new >> f".to_owned(),
        "echo new > f".to_owned(),
        "exec 3< f; echo new >> /proc/self/fd/3; echo more >> /dev/fd/3".to_owned(),
        "chmod 700 f".to_owned(),
        "ln f g; rm f; echo new >> g; mv g f".to_owned(),
        python("os.open('f', os.O_RDONLY | os.O_TRUNC)"),
        python("os.truncate('f', 2)"),
        python("f = os.open('f', 0); os.fchmod(f, 0o600); os.fchmod(f, 0o700)"),
        python("os.setxattr('f', 'user.b', b'2')"),
        python("os.removexattr(os.open('f', 0), 'user.a')"),
    ];
    each_user(|scene| {
        for act in &acts {
            scene.start_over(LINKED);
            let before = describe(scene, "~/store");
            scene.outside(act).ok();
            let expected = describe(scene, "~/store");
            assert_ne!(before, expected, "{act}");
            scene.start_over(LINKED);
            scene.inside(act).ok();
            assert_eq!(describe(scene, "~/store"), before, "{act}");
            assert_eq!(describe(scene, "f"), expected, "{act}");
        }
    });
}

#[test]
fn a_change_that_changes_nothing_keeps_the_link() {
    each_user(|scene| {
        scene.start_over(LINKED);
        let acts = r#"cat f && chmod 654 f && chown "$(id -u):$(id -g)" f &&
            python3 -c "import os; os.setxattr('f', 'user.a', b'1')""#;
        scene.inside(acts).ok();
        scene.outside("test f -ef ~/store").ok();
    });
}

#[test]
fn a_descriptor_does_not_reach_the_outside_name_once_its_own_is_gone() {
    each_user(|scene| {
        for act in [
            "echo new > /dev/fd/3",
            "chmod 777 /dev/fd/3",
            "echo other > f; echo new > /dev/fd/3",
            "ln -L /dev/fd/3 g; echo new > g",
        ] {
            let act = format!("exec 3< f; rm f; {act}");
            scene.start_over(LINKED);
            let state = || scene.outside("cat ~/store; stat -c %a ~/store").stdout;
            let before = state();
            scene.inside(&act);
            assert_eq!(state(), before, "{act}");
            scene.start_over(LINKED);
            scene.outside(&act).ok();
            assert_ne!(state(), before, "{act}");
        }
    });
}

#[test]
fn names_that_all_lie_in_the_project_stay_one_file() {
    each_user(|scene| {
        let same = "echo new >> a && chmod 700 d/b && test a -ef d/b && grep -q new d/b";
        scene.allows("mkdir d; echo old > a; ln a d/b", same);
        scene.allows("mkdir d", &format!("echo old > a && ln a d/b && {same}"));
    });
}

#[test]
fn another_name_does_not_open_a_denied_file() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["locked"]}}));
        let setup = "git init -q; git config core.hooksPath hooks; mkdir hooks";
        for denied in ["locked", ".bashrc", ".git/hooks/pre-push", "hooks/pre-push"] {
            scene.start_over(&format!("{setup}; echo old > {denied}; ln {denied} free"));
            scene.inside("echo new >> free").ok();
            assert_eq!(scene.read(denied), "old\n");
            assert_eq!(scene.read("free"), "old\nnew\n");
            scene
                .outside(&format!("ln -f {denied} free; echo new >> free"))
                .ok();
            assert_eq!(scene.read(denied), "old\nnew\n");
        }
    });
}

#[test]
fn a_name_that_the_host_adds_to_the_sandboxs_own_link_is_left_alone() {
    each_user(|scene| {
        let script = "echo old > a; ln a b; rm b; echo ready; read _; echo new >> a; echo done";
        let mut running = Talk::start(scene.srt().args(["sh", "-c", script]));
        assert_eq!(running.hear(), "ready");
        scene.outside("ln a ~/store").ok();
        assert_eq!(running.say("").hear(), "done");
        assert_eq!(scene.outside("cat ~/store a").ok(), "old\nold\nnew");
    });
}

#[test]
fn a_linked_log_that_the_caller_handed_in_is_written_in_place() {
    each_user(|scene| {
        scene.start_over(LINKED);
        let run = "srt -s ../settings.json sh -c 'echo a; echo b >> /dev/stdout; echo c' >> f";
        scene.outside(run).ok();
        assert_eq!(scene.read("f"), "old\na\nb\nc\n");
    });
}
