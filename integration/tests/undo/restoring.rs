//! What an undo restores, and what it leaves alone.

use integration::{Run, Talk, each_user, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::{assert_tree, record, tool, tree};

const PROJECT: &str = "git init -q; mkdir -p src/deep empty; echo one > src/a; echo two > src/deep/b; echo '*.db' > .gitignore
    git add -A; git -c user.name=t -c user.email=t@t commit -qm one; echo edited >> src/a; echo new > untracked; ln untracked twin; ln -s src/a link
    mkfifo pipe; chmod 750 src; python3 -c 'import sqlite3; sqlite3.connect(\"data.db\").executescript(\"create table t(x); insert into t values(1)\")'";

#[test]
fn real_damage_is_undone_exactly() {
    each_user(|scene| {
        for damage in [
            "rm -rf src untracked twin link pipe empty data.db .git/objects",
            "git reset -q --hard; git clean -qfdx; git checkout -qb other; git gc -q",
            ": > data.db; echo x >> twin; chmod 0 src/a src/deep",
            "python3 -c 'import sqlite3; sqlite3.connect(\"data.db\").executescript(\"drop table t\")'",
            "python3 -c 'import mmap; f = open(\"src/a\", \"r+b\"); mmap.mmap(f.fileno(), 0)[0] = 33'",
            "mv src moved; echo x >> moved/a; sed -i s/two/2/ moved/deep/b; mkdir src; ln -sf moved link",
            "ln src/a alias; echo x >> alias; rm alias; exec 3< untracked; echo x >> /proc/self/fd/3",
            "cp -p src/deep/b $TMPDIR/b; echo TWO > src/deep/b; touch -r $TMPDIR/b src/deep/b",
            "git config user.name other; touch \"$(printf 'odd\\377\\n%%41')\"",
        ] {
            scene.start_over(PROJECT);
            let start = tree(scene);
            record(scene, damage).ok();
            let end = tree(scene);
            assert_ne!(start, end, "{damage}");
            tool(scene, "undo --dry-run").ok();
            assert_tree(scene, &end, damage);
            tool(scene, "undo").ok();
            assert_tree(scene, &start, damage);
        }
    });
}

#[test]
fn what_the_user_changes_since_or_meanwhile_stays_unless_forced() {
    each_user(|scene| {
        scene
            .outside("for f in later saved appended own mine moved; do echo old > $f; done")
            .ok();
        let script = "for f in later saved appended own; do echo run > $f; done; mv moved away; mkdir new; touch new/run; echo ready; read go";
        let mut run = Talk::start(scene.srt().args(["--record", "sh", "-c", script]));
        assert_eq!(run.hear(), "ready");
        scene
            .outside("sed -i s/run/user/ saved; echo user >> appended; echo user > mine")
            .ok();
        tool(scene, "undo").exits(2).says("has not ended");
        assert_eq!(run.say("").end(), Some(0));
        scene
            .outside("echo user > later; echo user > new/mine; echo user > away")
            .ok();
        let all = || {
            scene
                .outside("cat later saved appended own mine moved new/* | xargs")
                .stdout
        };
        tool(scene, "undo")
            .exits(1)
            .says("alone later")
            .says("alone saved")
            .says("alone appended")
            .says("alone new:");
        assert_eq!(all(), "user user run user old user old user\n");
        tool(scene, "undo --force").ok();
        assert_eq!(all(), "old old old old user old\n");
        tool(scene, "undo").ok();
        assert_eq!(all(), "user user run user old user old user\n");
    });
}

#[test]
fn each_command_of_a_lasting_sandbox_is_a_run_and_a_path_can_be_undone_alone() {
    each_user(|scene| {
        scene
            .outside("mkdir d ~/other; echo 0 | tee d/a d/b ~/other/c")
            .ok();
        scene.set(json!({"record": true, "filesystem": {"allowWrite": [".", "~/other"]}}));
        let lasting = scene.detach(&[]);
        lasting
            .run("echo 1 | tee d/a ~/other/c; touch $TMPDIR/x")
            .ok();
        lasting.run("rm -r d; exit 3").exits(3);
        let runs: serde_json::Value =
            serde_json::from_str(tool(scene, "history --json").ok()).unwrap();
        assert_eq!(
            [&runs[0]["files"], &runs[0]["status"], &runs[1]["status"]],
            [2, 0, 3]
        );
        tool(scene, "undo 1 d").exits(1).says("d/a");
        tool(scene, "undo 2 d/a").ok();
        assert_eq!(scene.outside("ls d; cat d/a").ok(), "a\n1");
        scene
            .outside("cd d; srt-runtime undo 2; srt-runtime undo 1")
            .ok();
        assert_eq!(scene.outside("cat d/* ~/other/c").ok(), "0\n0\n0");
    });
}

#[test]
fn a_repository_that_the_user_has_committed_to_since_stays_whole() {
    each_user(|scene| {
        for since in ["git commit -q --allow-empty -m mine", "git branch mine"] {
            scene.start_over(&format!(
                "{PROJECT}; git config user.name t; git config user.email t@t"
            ));
            record(scene, "echo 2 > src/a; git commit -qam two").ok();
            record(scene, "touch -d 2001-01-01 .git/index; git status").ok();
            scene.outside(&format!("sleep 0.05; {since}; srt-runtime undo; git fsck --no-dangling && git log --all > /dev/null")).ok();
            assert_eq!(scene.read("src/a"), "one\nedited\n");
        }
    });
}

#[test]
fn an_undo_follows_no_planted_link() {
    each_user(|scene| {
        scene
            .outside("mkdir d ~/target; echo old > d/f; echo mine > ~/target/f")
            .ok();
        record(scene, "echo new > d/f").ok();
        scene.inside("rm -r d; ln -s ~/target d").ok();
        tool(scene, "undo --force").exits(1).says("symlink");
        assert_eq!(scene.read("../home/target/f"), "mine\n");
        scene
            .outside("rm d; mkdir d; srt-runtime undo --force 1")
            .ok();
        assert_eq!(scene.read("d/f"), "old\n");
    });
}

#[test]
fn an_interrupted_undo_can_be_run_again() {
    each_user(|scene| {
        scene
            .outside("mkdir a b; for n in $(seq 1000); do echo $n > a/$n; echo $n > b/$n; done")
            .ok();
        let start = tree(scene);
        record(scene, "sed -i s/1/x/ a/*; mv b c").ok();
        for sign in ["a/999", "c/500"]
            .map(|path| scene.work.join(path))
            .into_iter()
            .rev()
        {
            let mut undo = Talk::start(scene.runtime().args(["undo", "1"]));
            let was = sign.metadata().and_then(|status| status.modified()).ok();
            eventually("it is under way", || {
                was.is_none() || sign.metadata().and_then(|status| status.modified()).ok() != was
            });
            undo.signal(Signal::KILL);
            undo.end();
        }
        scene.runtime().args(["undo", "1"]).run().ok();
        assert_tree(scene, &start, "");
    });
}
