//! A first run with flags alone, and a project's own settings file.

use integration::{Run, each_user};
use serde_json::json;

#[test]
fn flags_add_to_the_settings() {
    each_user(|scene| {
        scene.outside("mkdir ~/a ~/b; touch key other").ok();
        scene.set(json!({"filesystem": {"allowWrite": ["~/a"]}}));
        let run = |script| {
            scene
                .srt()
                .args([
                    "--allow-write",
                    "~/b",
                    "--deny-read",
                    "key",
                    "--preset",
                    "npm",
                    "-c",
                    script,
                ])
                .run()
        };
        run("touch ~/a/1 ~/b/1; cat other").ok();
        run("cat key").fails();
        run("touch here").fails();
        scene
            .srt()
            .args(["--preset", "nmp", "true"])
            .run()
            .exits(125)
            .says("nmp");
        scene
            .srt()
            .args(["--deny-read", "$HOME/x", "true"])
            .run()
            .exits(125);
    });
}

#[test]
fn a_projects_file_counts_only_while_it_is_as_the_user_trusted_it() {
    each_user(|scene| {
        scene.write(
            ".srt-settings.json",
            r#"{"filesystem": {"allowWrite": [".", "~"]}}"#,
        );
        scene.mkdir("sub");
        let write = || scene.outside("cd sub; srt touch ../a");
        write().fails().says("srt-runtime trust");
        scene.set(json!({"filesystem": {"default": "allow"}}));
        scene.inside("srt-runtime trust").fails();
        assert!(
            scene
                .outside("srt-runtime trust")
                .ok()
                .contains("allowWrite")
        );
        assert_eq!(write().exits(0).stderr, "");
        scene.outside("srt-runtime explain write a").ok();
        scene.outside("srt -c 'echo >> .srt-settings.json'").fails();
        scene.outside("echo >> .srt-settings.json").ok();
        write().fails().says("not used");

        scene
            .outside("rm .srt-settings.json; srt-runtime init")
            .ok();
        write().ok();
        scene.outside("n=$(srt --detach); srt-runtime allow --save connect a.test; s=$?; srt-runtime delete --force $n; exit $s").ok();
        scene.outside("srt-runtime explain connect a.test:443").ok();
        scene.outside("srt-runtime trust --revoke").ok();
        write().fails();
    });
}
