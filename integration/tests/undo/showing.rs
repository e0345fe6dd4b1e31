//! `diff` and `history`.

use integration::each_user;
use serde_json::Value;

use crate::{record, tool};

#[test]
fn git_applies_the_patch_and_gets_the_runs_result() {
    each_user(|scene| {
        scene.outside(r"git init -q; seq 100 > long; printf 'a\r\nb\rc' > cr; echo x | tee gone mode kind 'a b'; : > empty; ln -s gone link; printf '\0a' > bin; cp -a . ../home/copy").ok();
        record(scene, r#"sed -i '5d;90s/$/x/' long; printf 'a\r\nb\rd\377' > cr; rm gone empty kind; chmod +x mode; ln -s long kind; ln -sf mode link; echo y >> 'a b'
            mkdir d; touch d/empty; echo 1 > 'd/"ü'; printf '\0b' > bin; git add -A; touch same; rm same"#).ok();
        let patch = tool(scene, "diff > ../home/patch; cat -v ../home/patch");
        assert!(
            patch
                .ok()
                .starts_with("Binary files a/bin and b/bin differ")
                && !patch.ok().contains(".git/"),
            "{patch:?}"
        );
        scene.outside("(cd ~/copy && git apply ../patch) && diff -r --no-dereference -x .git -x bin . ~/copy && test -x ~/copy/mode").ok();
        assert!(
            tool(scene, "diff --stat long")
                .ok()
                .ends_with("long   modified   +1 -2")
        );
        // A later run's changes are no part of it.
        record(scene, "echo later > long").ok();
        let first: Value = serde_json::from_str(tool(scene, "diff 1 long --json").ok()).unwrap();
        assert_eq!(
            [&first["files"][0]["added"], &first["files"][0]["removed"]],
            [1, 2]
        );
        tool(scene, "diff 9").exits(2).says("no run 9");
    });
}

#[test]
fn on_a_terminal_the_patch_is_paged_and_coloured_and_stays_text() {
    each_user(|scene| {
        tool(scene, "diff").exits(2).says("--record");
        record(scene, r"printf '\033]0;title\007\n' > f").ok();
        let shown =
            scene.outside("PAGER='sed s/^/paged/' script -qec 'srt-runtime diff' /dev/null");
        assert!(
            shown.ok().contains("paged\x1b[32m+") && !shown.ok().contains("\x1b]"),
            "{shown:?}"
        );
    });
}
