//! `--ask`, `askRead`, `askWrite` and `approve`.

use integration::{Approver, Run, Scene, Talk, User, each_user, eventually};
use serde_json::{Value, json};

use crate::grants::Shell;

fn waiting(scene: &Scene) -> u64 {
    let all: Vec<Value> =
        serde_json::from_str(scene.runtime().args(["sandboxes", "--json"]).run().ok()).unwrap();
    all.iter()
        .find(|one| one["workspace"] == scene.work.to_str().unwrap())
        .unwrap()["questions"]
        .as_u64()
        .unwrap()
}

#[test]
fn a_write_that_no_rule_names_waits_for_its_answer_while_other_calls_go_on() {
    each_user(|scene| {
        scene.outside("mkdir ~/a ~/b; ln -s ~/a link").ok();
        let mut shell = Shell::start(scene, &["--ask", "--audit", "../log"]);
        assert!(shell.can("for n in 1 2 3; do echo $n >> link/one & done; touch meanwhile"));
        eventually("it is asked", || waiting(scene) == 1);
        let mut approver = Approver::start(scene);
        let question = approver.answer("run", false);
        assert_eq!(
            [&question["access"], &question["target"]],
            ["write", scene.home.join("a/one").to_str().unwrap()]
        );
        assert!(question["program"].as_str().unwrap().ends_with("bash"));
        assert!(shell.can("wait; test $(wc -l < ~/a/one) = 3"));

        for (answer, succeeds) in [("once", true), ("no", false)] {
            shell.begin("echo x >> ~/b/two");
            approver.answer(answer, false);
            assert_eq!(shell.succeeded(), succeeds, "{answer}");
        }
        assert_eq!(scene.read("../home/b/two"), "x\n");
        // Neither a no nor a denial is asked about.
        assert!(!shell.can("echo x >> ~/b/two") && !shell.can("touch .bashrc"));
        shell.begin("mkdir ~/b/new && touch ~/b/new/x ~/b/y");
        approver.answer("save", true);
        assert!(shell.succeeded());
        eventually("it is saved", || {
            scene.read(&scene.settings).contains("~/b")
        });
        shell.0.hang_up();
        assert_eq!(approver.0.end(), Some(0));
        assert_eq!(
            scene
                .read("../log")
                .matches(r#""operation":"answer""#)
                .count(),
            4
        );
    });
}

#[test]
fn listed_paths_are_asked_about_reads_included() {
    each_user(|scene| {
        scene
            .outside("mkdir ~/docs; echo 1 | tee ~/docs/a .env package.json")
            .ok();
        scene.set(json!({"filesystem": {"allowWrite": ["."], "askRead": ["~/docs", ".env"], "askWrite": ["package.json"]}}));
        let mut shell = Shell::start(scene, &[]);
        let mut approver = Approver::start(scene);
        for act in [
            "test $(cat ~/docs/a) = 1",
            "test $(cat .env) = 1",
            "echo 2 > package.json",
        ] {
            for (answer, succeeds) in [("once", true), ("run", true)] {
                shell.begin(act);
                approver.answer(answer, false);
                assert_eq!(shell.succeeded(), succeeds, "{act}: {answer}");
            }
            assert!(shell.can(act));
        }
        scene.write("../home/docs/b", "2");
        shell.begin("cat ~/docs/b");
        approver.answer("no", false);
        assert!(!shell.succeeded() && !shell.can("touch ~/unasked"));
    });
}

#[test]
fn no_answer_or_wider_grant_opens_more_than_was_asked() {
    each_user(|scene| {
        scene
            .outside("mkdir -p ~/a/denied; echo secret | tee ~/a/key ~/a/masked ~/a/denied/x.json")
            .ok();
        scene.set(json!({
"filesystem": {"askRead": ["~/a/key", "~/a/masked", "~/a/**/*.json"], "denyRead": ["~/a/denied"]},
"credentials": {"files": [{"path": "~/a/masked", "mode": "mask", "injectHosts": []}]},
}));
        let mut shell = Shell::start(scene, &[]);
        assert!(!shell.can("grep -q secret ~/a/masked") && !shell.can("cat ~/a/denied/x.json"));
        shell.begin("grep -q secret ~/a/key");
        eventually("it is asked", || waiting(scene) == 1);
        scene.outside("srt-runtime allow write ~/a").ok();
        assert_eq!(waiting(scene), 1);
        let mut approver = Approver::start(scene);
        approver.answer("once", false);
        assert!(shell.succeeded());
    });
}

#[test]
fn no_answer_in_time_means_no_and_a_flood_is_shown_a_few_at_a_time() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({"askTimeout": "1s"}));
    scene
        .srt()
        .args(["--ask", "touch", "a"])
        .run()
        .fails()
        .says("file-write");
    scene.set(json!({}));
    let mut shell = Shell::start(&scene, &["--ask"]);
    assert!(shell.can("for n in $(seq 40); do touch $n & done"));
    eventually("all wait", || waiting(&scene) == 40);
    assert_eq!(
        scene
            .runtime()
            .args(["approve", "--json"])
            .run()
            .ok()
            .lines()
            .count(),
        16
    );
    let mut prompt = Talk::start(scene.runtime().arg("approve"));
    prompt.hear();
    assert!(prompt.hear().contains("/usr/bin/touch wants to write"));
    prompt.say("r+");
    assert!(shell.can("wait; test $(ls | wc -l) = 40"));
}
