//! Building sandboxes and running commands in them.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use integration::{Run, binary};
use serde_json::{Value, json};
use srt_runtime::{Error, Operation, Sandbox, Settings, annotate};

use crate::{builder, own_scene, shell, text};

fn writable() -> Value {
    json!({"filesystem": {"allowWrite": ["."]}})
}

#[test]
fn a_refusal_comes_back_with_its_command_and_annotates_its_errors() {
    let scene = own_scene();
    let sandbox = builder(&scene, writable()).build().unwrap();
    let allowed = shell(&sandbox, "echo a > inside && cat inside");
    assert_eq!((text(&allowed), allowed.violations.len()), ("a", 0));

    let refused = shell(&sandbox, "touch ../outside");
    assert!(refused.status.code() == Some(1) && !scene.has("../outside"));
    assert_eq!(refused.violations[0].operation, Operation::FileWrite);
    let annotated = annotate(&refused.stderr, &refused.violations);
    assert!(
        annotated.starts_with("touch: ")
            && annotated.contains("filesystem.allowWrite, or run: srt-runtime allow write")
            && annotated.ends_with("\n</sandbox_violations>\n")
    );
    assert!(sandbox.may_write("inside").allowed && !sandbox.may_write("../outside").allowed);
}

#[test]
fn a_commands_folder_and_variables_do_not_move_the_rules() {
    let scene = own_scene();
    let settings = json!({"filesystem": {"allowWrite": [".", "~/cache"]}, "environment": {"deny": ["SECRET"]}});
    let sandbox = builder(&scene, settings).build().unwrap();
    let script =
        "touch here ~/cache; touch ../work/there; echo $PWD $SHOWN$SECRET$GONE$SRT_LINK_FD";
    let mut command = sandbox.command("sh");
    command
        .args(["-c", script])
        .current_dir("../home")
        .env("HOME", &scene.home);
    command
        .env("SHOWN", "a")
        .env("SECRET", "b")
        .env("GONE", "c")
        .env_remove("GONE");
    for _ in 0..2 {
        assert_eq!(
            text(&command.output().unwrap()),
            format!("{} a", scene.home.display())
        );
    }
    assert!(scene.has("there") && !scene.has("../home/here") && !scene.has("../home/cache"));
    assert!(command.env("A=B", "c").output().is_err());
}

#[test]
fn a_programs_name_is_never_read_by_a_shell() {
    let scene = own_scene();
    let sandbox = builder(&scene, writable()).build().unwrap();
    for name in ["touch made", "--version"] {
        assert_eq!(
            sandbox.command(name).output().unwrap().status.code(),
            Some(127)
        );
    }
    assert!(!scene.has("made"));
    assert!(
        sandbox
            .command("touch")
            .arg("made")
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn a_running_command_streams_its_output_and_refusals_until_it_is_killed() {
    let scene = own_scene();
    let sandbox = builder(&scene, writable()).build().unwrap();
    let mut command = sandbox.command("sh");
    command.args([
        "-c",
        "sleep 600 & while read -r name; do touch $name 2> /dev/null; echo $?; done",
    ]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let violations = child.violations();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"inside\n../outside\n")
        .unwrap();
    let statuses: Vec<_> = output
        .by_ref()
        .lines()
        .take(2)
        .map(Result::unwrap)
        .collect();
    assert_eq!(statuses, ["0", "1"]);
    assert!(violations.recv().unwrap().target.ends_with("/outside"));
    assert!(child.try_wait().unwrap().is_none());

    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());
    // The pipe ends only once `sleep` has gone too.
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
    assert!(
        violations
            .iter()
            .all(|event| event.target.ends_with("/outside"))
    );
}

#[test]
fn many_threads_and_sandboxes_keep_their_rules_and_events_apart() {
    let scene = own_scene();
    std::thread::scope(|threads| {
        for own in 0..8 {
            let scene = &scene;
            threads.spawn(move || {
                scene.mkdir(own.to_string());
                let settings = json!({"filesystem": {"allowWrite": [own.to_string()]}});
                let sandbox = builder(scene, settings).build().unwrap();
                for round in 0..3 {
                    let output = shell(
                        &sandbox,
                        &format!("touch {own}/{round} refused-{own}-{round}"),
                    );
                    let wanted = format!("refused-{own}-{round}");
                    assert!(scene.has(format!("{own}/{round}")) && !output.violations.is_empty());
                    assert!(
                        output
                            .violations
                            .iter()
                            .all(|event| event.target.ends_with(&wanted))
                    );
                }
            });
        }
    });
}

#[test]
fn a_command_can_change_neither_its_settings_file_nor_srt() {
    let scene = own_scene();
    scene.write("settings.json", writable().to_string());
    scene.command("cp").arg(binary("srt")).arg("srt").run().ok();
    let settings = Settings::load(scene.work.join("settings.json")).unwrap();
    let sandbox = Sandbox::builder(settings)
        .workspace(&scene.work)
        .srt(scene.work.join("srt"));
    let sandbox = sandbox.build().unwrap();
    let script =
        "touch other; for name in other settings.json srt; do rm $name && echo $name; done; true";
    assert_eq!(text(&shell(&sandbox, script)), "other");
}

#[test]
fn a_wrapped_line_holds_anywhere_after_its_sandbox_has_gone() {
    let scene = own_scene();
    let sandbox = builder(&scene, writable()).build().unwrap();
    let line = sandbox.wrap(["touch", "../work/a b", "here"]).unwrap();
    drop(sandbox);
    scene
        .command(&line[0])
        .args(&line[1..])
        .current_dir(&scene.home)
        .run()
        .fails();
    assert!(scene.has("a b") && !scene.has("../home/here"));

    let secret = json!({"network": {"parentProxy": {"http": "http://me:hunter2@proxy.test"}}});
    let sandbox = builder(&scene, secret).build().unwrap();
    assert!(
        sandbox
            .wrap(["true"])
            .unwrap_err()
            .to_string()
            .contains("password")
    );
    assert!(!format!("{sandbox:?} {:?}", sandbox.settings()).contains("hunter2"));
}

#[test]
fn what_cannot_work_is_an_error_that_names_its_cause() {
    let scene = own_scene();
    let misspelled = r#"{"netwrk": {}}"#.parse::<Settings>();
    assert!(matches!(misspelled, Err(Error::Settings(text)) if text.contains("\"network\"")));
    for (builder, cause) in [
        (
            builder(&scene, json!({"network": {"allowedDomains": ["a b"]}})),
            "network.allowedDomains",
        ),
        (
            builder(&scene, json!({})).workspace("/absent"),
            "/absent as the workspace",
        ),
        (
            builder(&scene, json!({})).workspace(&scene.settings),
            "as the workspace",
        ),
        (builder(&scene, json!({})).srt("/absent"), "/absent as srt"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let sandbox = builder(&scene, json!({})).build().unwrap();
    let error = sandbox
        .command("true")
        .current_dir("absent")
        .spawn()
        .unwrap_err();
    assert!(error.to_string().contains("work/absent"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_settings_file_that_no_rule_can_name_is_refused() {
    use std::os::unix::ffi::OsStrExt;

    let scene = own_scene();
    let build = |name: &[u8]| {
        let file = scene.work.join(std::ffi::OsStr::from_bytes(name));
        scene.write(&file, writable().to_string());
        let builder = Sandbox::builder(Settings::load(file).unwrap());
        builder.workspace(&scene.work).srt(binary("srt")).build()
    };
    assert!(!build(b"a").unwrap().may_write("a").allowed);
    let error = build(b"a\xff").unwrap_err().to_string();
    assert!(error.contains("not UTF-8"), "{error}");
}
