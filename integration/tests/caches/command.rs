//! `srt-runtime cache`.

use integration::{Scene, each_user};
use serde_json::{Value, json};

use crate::{STORE, in_other_project, presets};

fn listed(scene: &Scene) -> Vec<Value> {
    serde_json::from_str(scene.outside("srt-runtime cache --json").ok()).unwrap()
}

#[test]
fn caches_are_listed_and_cleared_by_project() {
    each_user(|scene| {
        assert!(listed(scene).is_empty());
        presets(scene, json!({}));
        scene.inside("head -c 2M /dev/zero > ~/.npm/a").ok();
        in_other_project(scene, "true").ok();
        let own = &listed(scene)[1];
        assert_eq!(own["project"], json!(scene.work));
        assert!(own["bytes"].as_u64().unwrap() >= 2 << 20);
        let line = format!(" MiB  {}", scene.work.display());
        assert!(scene.outside("srt-runtime cache").ok().ends_with(&line));
        scene.outside("srt-runtime cache clear").ok();
        assert_eq!(listed(scene).len(), 1);
        scene.inside("cat ~/.npm/a").fails();
        let removed = "rm -rf ~/other; srt-runtime cache clear ~/other";
        scene.outside(removed).ok();
        scene.outside(removed).exits(2).says("has no caches");
        scene.outside("srt-runtime cache clear --all").ok();
        assert!(listed(scene).is_empty());
    });
}

#[test]
fn clearing_copes_with_closed_and_deep_folders_and_follows_no_link() {
    each_user(|scene| {
        presets(scene, json!({}));
        scene.write("kept/file", "x");
        scene.outside("chmod 555 kept").ok();
        let fill = "work=$PWD; cd ~/go/pkg; mkdir -p m/closed $(printf 'd/%.0s' $(seq 200))
            touch m/closed/a; ln -s $work/kept m/link; chmod 0 m/closed; chmod 555 m";
        scene.inside(&format!("set -e; {fill}")).ok();
        scene.outside("srt-runtime cache clear").ok();
        assert_eq!(scene.outside(&format!("ls {STORE}/projects")).ok(), "");
        let untouched = scene.outside("stat -c %a kept; cat kept/file; chmod 755 kept");
        assert_eq!(untouched.ok(), "555\nx");
    });
}

#[test]
fn a_store_of_a_later_format_is_left_alone() {
    each_user(|scene| {
        presets(scene, json!({}));
        scene.inside("touch ~/.npm/a").ok();
        let later = format!("sed -i s/:1,/:2,/ {STORE}/projects/*/project.json");
        scene.outside(&later).ok();
        scene.inside("touch ~/.npm/a").fails().says("format 2");
    });
}
