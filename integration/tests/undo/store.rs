//! Where the record is kept, and how much of it.

use integration::{Run, Scene, User, each_user, require};
use serde_json::json;

use crate::{record, tool};

#[test]
fn no_workload_reaches_the_record() {
    each_user(|scene| {
        scene.write("secret", "old");
        scene.set(json!({"filesystem": {"allowWrite": [".", "~"]}}));
        record(scene, "rm secret").ok();
        let kept = "cat ~/.cache/srt-runtime/history/*/1/*-*";
        assert_eq!(scene.outside(kept).ok(), "old");
        assert_eq!(
            scene
                .outside("stat -c %a ~/.cache/srt-runtime/history/*")
                .ok(),
            "700"
        );
        for act in [
            kept,
            "rm -r ~/.cache/srt-runtime/history",
            "mv ~/.cache ~/moved",
        ] {
            scene.inside(act).fails();
        }
        scene.inside("touch ~/.cache/other").ok();
    });
}

#[test]
fn the_oldest_runs_are_forgotten_past_the_bounds() {
    let scene = &Scene::new(User::Ordinary);
    scene.set(json!({"filesystem": {"allowWrite": ["."]}, "history": {"maxSize": "2500K"}}));
    for _ in 0..5 {
        record(scene, "head -c 1M /dev/urandom > big").ok();
    }
    let ids = || tool(scene, "history | awk 'NR > 1 { print $1 }' | xargs").stdout;
    assert_eq!(ids(), "4 5\n");
    tool(scene, "history prune").ok();
    assert_eq!(ids(), "4 5\n");
    tool(scene, "history prune --all").ok();
    assert_eq!(ids(), "\n");
}

#[test]
fn a_record_of_the_first_format_opens_and_one_of_a_later_format_is_refused() {
    let scene = &Scene::new(User::Ordinary);
    record(scene, "true").ok();
    let folder = scene
        .outside("echo ~/.cache/srt-runtime/history/*/1")
        .ok()
        .to_owned();
    let put = |name: &str, text: &str| {
        scene.write(
            format!("{folder}/{name}"),
            text.replace("/work", scene.work.to_str().unwrap()),
        )
    };
    put("run.json", include_str!("fixtures/1/run.json"));
    put("journal", include_str!("fixtures/1/journal"));
    put("end.json", include_str!("fixtures/1/end.json"));
    put("a-b.copy", "old\n");
    tool(scene, "undo").ok();
    assert_eq!(scene.read("notes"), "old\n");
    put("run.json", r#"{"version": 99}"#);
    tool(scene, "history").exits(2).says("format 99");
}

#[test]
fn a_change_whose_old_state_has_no_room_is_refused() {
    if !require(rustix::process::geteuid().is_root(), "root") {
        return;
    }
    let scene = &Scene::new(User::Root);
    let script = r#"mkdir ~/.cache; mount -t tmpfs -o size=1M full ~/.cache; head -c 2M /dev/zero > big; echo old > small
        srt --record --allow-write . -c 'echo new > small; ! rm big && ! true > big && exit 7' && exit 1
        test $(wc -c < big) = 2097152; srt-runtime undo > /dev/null; cat small"#;
    let outcome = scene
        .command("unshare")
        .args(["--mount", "sh", "-ec", script])
        .run();
    assert_eq!(
        outcome.says("cannot be recorded: No space left").ok(),
        "old"
    );
}
