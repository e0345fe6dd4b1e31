//! The one bound on `TMPDIR` and `/dev/shm`.
#![cfg(target_os = "linux")]

use integration::each_user;
use integration::engines::with_machine;
use serde_json::json;

const FILL_BOTH: &str = "head -c 3M /dev/zero > $TMPDIR/a && head -c 3M /dev/zero > /dev/shm/a";
const SIZES: &str = "df -B1 --output=size $TMPDIR /dev/shm | tail -n 2";

#[test]
fn both_folders_share_one_bound_that_a_setting_moves() {
    each_user(|scene| {
        let sizes = scene.inside(SIZES);
        let mut sizes = sizes.ok().split_whitespace();
        assert!(sizes.all(|size| size.parse::<u64>().unwrap() <= 4 << 30));
        let many = "cd $TMPDIR && seq 1100 | xargs touch";
        scene.inside(&format!("{FILL_BOTH} && {many}")).ok();
        scene.set(json!({"resources": {"tempSize": "4M"}}));
        for script in [FILL_BOTH, many] {
            let failed = scene.inside(script);
            failed.fails().says("No space").says("resources.tempSize");
        }
        let apart = "touch $TMPDIR/a; ls -A /dev/shm; stat -c %a $TMPDIR /dev/shm";
        assert_eq!(scene.inside(apart).ok(), "1777\n1777");
        scene.set(json!({"resources": {"tempSize": "64G"}}));
        assert!(scene.inside(SIZES).ok().ends_with("68719476736"));
    });
}

#[test]
fn a_host_bundle_has_the_same_bound() {
    each_user(|scene| {
        let run = |size| {
            scene.set(json!({"resources": {"tempSize": size}}));
            scene.outside(&format!(
                "srt-runtime bundle -s {} -o ~/box -- sh -c '{FILL_BOTH}' && srt-runtime --root ~/state run ~/box",
                scene.settings.display()
            ))
        };
        run("8M").ok();
        run("4M").fails().says("No space");
    });
}

#[test]
fn a_container_has_the_bound_and_keeps_its_engines_shared_memory() {
    with_machine(&[], |machine| {
        let mut bundle = machine.bundle("one");
        bundle.settings(json!({"filesystem": {}, "resources": {"tempSize": "4M"}}));
        let fill = |path| format!("dd if=/dev/zero of={path} bs=1M count=6");
        bundle.run(&fill("/dev/shm/a")).ok();
        bundle.run(&fill("$TMPDIR/a")).fails().says("No space");
    });
}
