//! What a command writes into a cache reaches its project's later runs, and nobody else.

use integration::{Run, Talk, each_user};
use serde_json::json;

use crate::{STORE, in_other_project, presets, under};

const PLANT: &str = "mkdir -p ~/.cargo/registry/src && echo x > ~/.cargo/registry/src/build.rs";
const PLANTED: &str = "cat ~/.cargo/registry/src/build.rs";

#[test]
fn a_cache_lasts_for_its_project_and_reaches_neither_the_host_nor_another() {
    each_user(|scene| {
        for files in [
            json!({}),
            json!({"allowWrite": ["~"]}),
            json!({"default": "allow"}),
            json!({"denyRead": ["~"], "allowRead": ["~/other"]}),
        ] {
            scene.start_over("true");
            presets(scene, files);
            scene.inside(PLANT).ok();
            assert_eq!(scene.inside(PLANTED).ok(), "x");
            scene.outside(PLANTED).fails();
            in_other_project(scene, PLANTED).fails();
        }
    });
}

#[test]
fn no_sandbox_reaches_the_stores_or_swaps_a_cache_though_home_is_writable() {
    each_user(|scene| {
        let files = json!({"allowWrite": ["~"]});
        scene.set(json!({"filesystem": files}));
        scene.inside(&format!("mkdir -p {STORE}")).fails();
        presets(scene, files.clone());
        scene.inside(PLANT).ok();
        for act in ["mv ~/.cargo ~/moved", "echo x > ~/.cargo/.global-cache"] {
            scene.inside(act).fails();
        }
        under(scene, "listener", "mv ~/.cargo ~/moved").fails();
        scene.inside("touch ~/.cargo/other").ok();
        let read = format!("cat {STORE}/projects/work-*/guarded/cargo/registry/src/build.rs");
        scene.outside(&read).ok();
        assert_eq!(scene.outside(&format!("stat -c %a {STORE}")).ok(), "700");
        for _ in 0..2 {
            for act in [&read, &format!("touch {STORE}/x"), "mv ~/.cache ~/moved"] {
                in_other_project(scene, act).fails();
            }
            scene.set(json!({"filesystem": files}));
        }
    });
}

#[test]
fn the_hosts_cache_is_unchanged_though_the_host_remakes_it() {
    each_user(|scene| {
        presets(scene, json!({"allowWrite": ["~"]}));
        let script = "touch ~/.npm/a && echo ready; read go; touch ~/.npm/b; echo done";
        let mut talk = Talk::start(scene.srt().args(["sh", "-c", script]));
        assert_eq!(talk.hear(), "ready");
        scene.outside("rmdir ~/.npm && mkdir ~/.npm").ok();
        talk.say("go");
        assert_eq!(talk.hear(), "done");
        assert_eq!(scene.outside("ls -A ~/.npm").ok(), "");
    });
}

#[test]
fn sandboxes_of_one_project_share_its_locks_and_no_other_does() {
    each_user(|scene| {
        presets(scene, json!({}));
        let hold = "exec 3>> ~/.cargo/.package-cache; flock 3; echo held; read end";
        let mut talk = Talk::start(scene.srt().args(["sh", "-c", hold]));
        assert_eq!(talk.hear(), "held");
        let take = "flock -n ~/.cargo/.package-cache true";
        scene.inside(take).fails();
        scene.outside(take).ok();
        in_other_project(scene, take).ok();
    });
}

#[test]
fn what_allow_write_names_stays_the_hosts() {
    each_user(|scene| {
        presets(
            scene,
            json!({"allowWrite": ["~/.cargo/registry", "~/.npm/_logs"]}),
        );
        scene.inside(PLANT).ok();
        scene.outside(PLANTED).ok();
        assert_eq!(under(scene, "no-mounts", "echo $CARGO_HOME").ok(), "");
        scene.inside("touch ~/.npm/_logs/a ~/.npm/b").ok();
        assert_eq!(scene.outside("cd ~/.npm; find . -type f").ok(), "./_logs/a");
    });
}

#[test]
fn caches_follow_the_tools_variables() {
    each_user(|scene| {
        presets(scene, json!({}));
        let run = |script: &str| {
            let mut command = scene.srt();
            for name in ["CARGO_HOME", "GOMODCACHE", "XDG_CACHE_HOME"] {
                command.env(name, scene.home.join(name));
            }
            command.args(["sh", "-c", script]).run()
        };
        let files = "~/CARGO_HOME/git/a ~/GOMODCACHE/a ~/XDG_CACHE_HOME/go-build/a";
        run(&format!("touch {files}")).ok();
        run(&format!("cat {files}")).ok();
        assert_eq!(scene.outside(&format!("ls {files}")).stdout, "");
        assert!(!scene.has(scene.home.join(".cargo")));
    });
}

#[test]
fn each_kind_of_sandbox_has_the_projects_cache() {
    each_user(|scene| {
        presets(scene, json!({"allowWrite": [".", "~"]}));
        scene.write(scene.home.join(".cargo/config.toml"), "mine");
        scene.inside("echo 1 > ~/.npm/a").ok();
        let settings = scene.settings.display();
        let nested = format!("srt -s {settings} -c 'echo 2 >> ~/.npm/a'");
        scene.inside(&nested).ok();
        let by_variables = "echo 3 >> $npm_config_cache/a && cat $CARGO_HOME/config.toml";
        assert_eq!(under(scene, "no-mounts", by_variables).ok(), "mine");
        under(scene, "no-mounts", "touch ~/.npm/a").fails();
        let bundle = format!(
            "srt-runtime bundle -s {settings} -o ~/box -- sh -c 'echo 4 >> ~/.npm/a; ! ls {STORE}/* /dev/srt/caches'
            srt-runtime --root ~/state run ~/box"
        );
        assert_eq!(scene.outside(&bundle).ok(), "");
        assert_eq!(scene.inside("cat ~/.npm/a").ok(), "1\n2\n3\n4");
        presets(scene, json!({}));
        under(scene, "listener", "echo 5 > ~/.npm/a").ok();
        assert_eq!(under(scene, "listener", "cat ~/.npm/a").ok(), "5");
        assert_eq!(scene.outside("ls -A ~/.npm").ok(), "");
    });
}
