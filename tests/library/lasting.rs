//! A sandbox that outlives its commands, the futures, and wrapped command lines.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use integration::{Run, eventually};
use serde_json::json;
use srt_runtime::{Access, Answer};

use crate::{builder, own_scene, shell, text};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (
        Waker::from(Arc::new(Unpark(std::thread::current()))),
        pin!(future),
    );
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn commands_share_a_lasting_sandbox_and_each_has_its_own_end() {
    let scene = own_scene();
    let sandbox = block_on(builder(&scene, json!({})).lasting().build_async()).unwrap();
    text(&shell(&sandbox, "echo kept > $TMPDIR/file"));
    assert_eq!(
        text(
            &block_on(
                sandbox
                    .command("sh")
                    .args(["-c", "cat $TMPDIR/file"])
                    .output_async()
            )
            .unwrap()
        ),
        "kept"
    );
    let late = sandbox
        .command("sleep")
        .arg("100")
        .timeout(Duration::from_millis(200))
        .output()
        .unwrap();
    assert_eq!(
        (
            late.status.code(),
            late.timed_out,
            shell(&sandbox, "exit 124").timed_out
        ),
        (Some(124), true, false)
    );

    assert_eq!(shell(&sandbox, "touch a").violations.len(), 1);
    sandbox.allow(Access::Write, ".").unwrap();
    text(&shell(&sandbox, "touch a"));
    assert!(sandbox.allow(Access::Connect, "a b").is_err());

    let mut sleep = sandbox.command("sleep");
    let mut dropped = Box::pin(sleep.arg("200").output_async());
    assert!(
        dropped
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    eventually("it runs", || {
        shell(&sandbox, "pgrep -x sleep").status.success()
    });
    drop(dropped);
    eventually("it ends", || {
        !shell(&sandbox, "pgrep -x sleep").status.success()
    });
    sandbox.close().unwrap();
    assert_eq!(shell(&sandbox, "true").status.code(), Some(125));
}

#[test]
fn a_wrapped_line_asks_and_reports_while_its_sandbox_exists() {
    let scene = own_scene();
    let answer = |question: &srt_runtime::Question| {
        if question.target.ends_with("yes") {
            Answer::Once
        } else {
            Answer::No
        }
    };
    let sandbox = builder(&scene, json!({}))
        .on_question(answer)
        .build()
        .unwrap();
    let run = |line: &[std::ffi::OsString]| scene.command(&line[0]).args(&line[1..]).run();
    let (yes, no) = (
        sandbox.wrap(["mkdir", "yes"]).unwrap(),
        sandbox.wrap(["mkdir", "no"]).unwrap(),
    );
    run(&yes).ok();
    run(&no).fails();
    assert!(sandbox.violations().recv().unwrap().target.ends_with("/no"));
    std::fs::remove_dir(scene.work.join("yes")).unwrap();
    drop(sandbox);
    run(&yes).fails().says("file-write");
}

#[test]
fn a_commands_run_can_be_shown_and_undone() {
    let scene = crate::own_scene();
    for is_lasting in [false, true] {
        scene.write("notes", "old\n");
        let builder = crate::builder(
            &scene,
            serde_json::json!({"record": true, "filesystem": {"allowWrite": ["."]}}),
        );
        let sandbox = if is_lasting {
            builder.lasting()
        } else {
            builder
        }
        .build()
        .unwrap();
        let run = crate::shell(&sandbox, "echo new > notes").run;
        crate::shell(&sandbox, "touch later");
        let history = sandbox.history().unwrap();
        assert!(
            history
                .diff(run, None)
                .unwrap()
                .patch()
                .ends_with(b"-old\n+new\n")
        );
        let undone = history
            .undo(&srt_runtime::UndoOptions {
                run,
                ..Default::default()
            })
            .unwrap();
        assert_eq!(
            (undone.restored.len(), scene.read("notes")),
            (1, "old\n".to_owned())
        );
    }
}
