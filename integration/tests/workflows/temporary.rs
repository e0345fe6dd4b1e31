//! `/tmp`, and moves between mounts.

use integration::{Talk, each_user, eventually};
use serde_json::json;

use crate::workflow::Workflow;

#[test]
fn tmp_is_private_and_shows_the_hosts_files_unchanged() {
    each_user(|scene| {
        let name = format!("{}-", scene.base.display());
        let tidy = || scene.outside(&format!("rm -rf {name}*"));
        scene
            .outside(&format!("echo host | tee {name}old {name}hidden"))
            .ok();
        scene.set(
            json!({"filesystem": {"allowWrite": ["."], "denyRead": [format!("{name}hidden")]}}),
        );
        let mut shell = Talk::start(scene.srt().args(["--quiet", "sh"]));
        let mut says = |script: &str| {
            shell
                .say(&format!("({script}) 2> /dev/null || echo refused"))
                .hear()
        };
        assert_eq!(
            says(&format!(
                "cd /tmp; mkdir {name}own; echo own > {name}own/f; cat {name}own/f"
            )),
            "own"
        );
        assert_eq!(says(&format!("cat {name}old")), "host");
        scene
            .outside(&format!("srt-runtime allow write {name}new"))
            .fails()
            .says("a /tmp of its own");
        for act in [
            "echo x > {}old",
            "rm {}old",
            "cat {}hidden",
            "touch ../outside",
            "touch .bashrc",
        ] {
            assert_eq!(says(&act.replace("{}", &name)), "refused", "{act}");
        }
        scene
            .outside(&format!(
                "! test -e {name}own && echo later | tee {name}later {name}own"
            ))
            .ok();
        eventually("a new file shows", || {
            says(&format!("cat {name}later")) == "later"
        });
        tidy();
        eventually("a removed file goes", || {
            says(&format!("cat {name}old")) == "refused"
        });
        assert_eq!(says(&format!("cat {name}own/f")), "own");
        scene
            .outside(&format!(
                "srt-runtime explain -s ../settings.json write {name}new"
            ))
            .ok();
    });
}

#[test]
fn a_temporary_file_moves_into_the_workspace_even_while_it_is_open() {
    Workflow::new("temporary files")
        .needs("python3 zsh")
        .step(
            r#"python3 -c '
import os, tempfile
for n, folder in enumerate([None, "/tmp"]):
    os.replace(tempfile.mkstemp(dir=folder)[1], f"empty{n}")
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write("before "); file.flush(); os.rename(file.name, f"open{n}"); file.write("after")
    tree = tempfile.mkdtemp(dir=folder); os.mkdir(tree + "/d"); os.symlink("d", tree + "/l"); open(tree + "/d/f", "w").write("x"); os.rename(tree, f"tree{n}")
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.link(file.name, f"linked{n}"); file.write(b"late")
'
        zsh -fc 'cat <<END
here
END'"#,
        )
        .compare();
}

#[test]
fn links_and_renames_cross_write_roots_under_the_rules_of_both() {
    each_user(|scene| {
        scene
            .outside("mkdir ~/other; touch ~/other/a ~/other/b ~/other/frozen  ~/closed")
            .ok();
        scene.set(json!({"presets": ["pip"], "filesystem": {"allowWrite": [".", "~/other"], "denyWrite": ["~/other/frozen"]}}));
        let rename = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'";
        scene.inside(&format!("ln ~/other/a a && test a -ef ~/other/a && {rename} ~/other/b b && touch ~/.cache/uv/c && ln ~/.cache/uv/c c && {rename} b ~/.cache/uv/b")).ok();
        scene
            .inside(&format!(
                "mkdir -p /tmp/p/refs; touch /tmp/p/.bashrc; {rename} /tmp/p p && rm -r p"
            ))
            .ok();
        for act in [
            "ln ~/closed x",
            "ln ~/other/frozen x",
            "ln ~/other/a .bashrc",
            "ln a ~/x",
            "@ ~/other/frozen x",
            "@ ~/other/a .bashrc",
            "@ a ~/x",
            "touch /tmp/t; @ /tmp/t .bashrc",
            "git init -q /tmp/r; touch /tmp/r/.git/hooks/pre-commit; @ /tmp/r r",
            "mkdir -p /tmp/c/hooks; @ /tmp/c .claude",
            "mkdir -p /tmp/t/r/objects /tmp/t/r/refs /tmp/t/r/worktrees; @ /tmp/t t",
            "exec > /tmp/t 2>&1; @ /tmp/t t",
        ] {
            scene.inside(&act.replace('@', rename)).fails();
        }
    });
}
