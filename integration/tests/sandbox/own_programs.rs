//! A command cannot replace the programs that would confine the next one.

use integration::each_user;

const INSTALL: &str =
    "mkdir bin links; cp $(which srt srt-runtime) bin; ln -s ../bin/srt ../bin/srt-runtime links";

/// Each takes the script in `$ACT`.
const STARTS: [&str; 5] = [
    r#"bin/srt -s ../settings.json -c "$ACT""#,
    r#"links/srt -s ../settings.json -c "$ACT""#,
    r#"PATH=$PWD/links:$PATH srt -s ../settings.json -c "$ACT""#,
    r#"srt -s ../settings.json bin/srt -s ../settings.json -c "$ACT""#,
    r#"srt-runtime bundle -s ../settings.json -o ../box -- sh -c "$ACT" && links/srt-runtime --root ../state run ../box"#,
];

#[test]
fn the_running_binary_cannot_be_replaced() {
    each_user(|scene| {
        scene.start_over(INSTALL);
        for start in STARTS {
            let mut acts = vec!["mv x bin/srt", "mv x bin/srt-runtime", "mv bin old"];
            if start.contains("links") {
                acts.extend(["mv x links/srt", "rm links/srt-runtime", "mv links old"]);
            }
            let run = |act| scene.outside(&format!("touch x; ACT='{act}'; {start}"));
            for act in acts {
                run(act).fails();
            }
            run("mv x bin/other && mv bin/other links").ok();
        }
        let explain = |path| {
            scene.outside(&format!(
                "bin/srt-runtime explain -s ../settings.json write {path}"
            ))
        };
        assert!(explain("bin/srt").exits(1).stdout.contains("own program"));
        explain("bin/other").ok();
        // Another installation is an ordinary file.
        scene.inside("touch x; mv x bin/srt").ok();
    });
}
