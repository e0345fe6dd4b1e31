//! What `--agent` does for any agent, shown with a profile of the user's whose program is the shell.

use integration::{Outcome, Scene, User, each_user};
use serde_json::json;

use crate::model::Model;

const PROFILE: &str = ".config/srt-runtime/agents/mine.json";

fn with_profile(scene: &Scene) {
    let profile = json!({
        "version": 1, "program": "sh", "install": "apt install dash", "arguments": ["-c"], "make": ["~/.mine"],
        "providers": [{"hosts": ["api.example.test"], "keyVariables": ["MINE_API_KEY"], "baseUrlVariables": ["MINE_URL"], "keyFiles": {"~/.mine/login": "key=(\\S+)"}}],
        "refreshedPattern": "refresh=", "loginUrls": ["https://login.example.test/auth"],
        "settings": {"filesystem": {"hold": ["~/.mine"], "allowWrite": ["~/.mine/login"], "perProject": ["~/.mine/scripts"]}, "history": {"exclude": ["~/.mine"]}},
    });
    scene.write(scene.home.join(PROFILE), profile.to_string());
}

fn run(scene: &Scene, before: &str, flags: &str, script: &str) -> Outcome {
    scene.write("../script", script);
    scene.outside(&format!(
        "{before} srt {flags} --agent mine \"$(cat ../script)\""
    ))
}

#[test]
fn an_unknown_a_missing_and_a_malformed_agent_are_explained() {
    let scene = &Scene::new(User::Ordinary);
    with_profile(scene);
    scene
        .outside("srt --agent ../x")
        .exits(125)
        .says("aider, claude, codex, gemini, mine, opencode, qwen");
    scene
        .outside("PATH=/absent $(command -v srt) --agent codex")
        .exits(127)
        .says("npm install -g @openai/codex");
    scene
        .outside("cd; srt --agent mine true")
        .exits(125)
        .says("start it in a project's folder");
    run(scene, "", "", "true").ok();
    scene.write(
        scene.home.join(PROFILE),
        r#"{"version": 1, "programme": "sh"}"#,
    );
    run(scene, "", "", "true")
        .exits(125)
        .says("mine.json")
        .says("programme");
}

#[test]
fn the_key_goes_to_an_allowed_base_url_and_to_no_other_host() {
    each_user(|scene| {
        with_profile(scene);
        let [base, other] = [Model::start(), Model::start()];
        let variables = format!(
            "MINE_API_KEY=dummy-secret-value MINE_URL=http://localhost:{}/v1",
            base.port
        );
        let send = format!(
            "echo $MINE_API_KEY; for port in {} {}; do curl -s -H \"key: $MINE_API_KEY\" http://localhost:$port; done; :",
            base.port, other.port
        );
        let allow = |model: &Model| format!("--allow-host localhost:{}", model.port);
        run(scene, &variables, &allow(&other), &send).says(&format!("add {}", allow(&base)));
        assert_eq!(base.heard().0, "");
        scene.outside("srt-runtime init").ok();
        assert!(
            run(
                scene,
                &variables,
                &[allow(&base), allow(&other)].join(" "),
                &send
            )
            .ok()
            .starts_with("srt_stand_in_")
        );
        assert!(
            base.heard().0.contains("dummy-secret-value")
                && !other.heard().0.contains("dummy-secret-value")
        );
    });
}

#[test]
fn a_fixed_login_is_masked_and_a_renewed_one_lasts_past_an_undo() {
    each_user(|scene| {
        with_profile(scene);
        run(
            scene,
            "",
            "",
            "echo key=dummy-one > ~/.mine/login; echo planted | tee ~/.mine/hook ~/.mine/scripts/a",
        )
        .ok();
        assert!(
            run(
                scene,
                "",
                "",
                "cat ~/.mine/hook ~/.mine/scripts/a ~/.mine/login"
            )
            .ok()
            .starts_with("planted\nplanted\nkey=srt_stand_in_")
        );
        scene.outside("grep -r planted ~/.mine").fails();
        scene.outside("echo refresh=one >> ~/.mine/login").ok();
        run(scene, "", "", "touch a; echo refresh=two > ~/.mine/login")
            .says("it can read ~/.mine/login")
            .ok();
        assert_eq!(
            scene
                .outside("srt-runtime undo > /dev/null; cat ~/.mine/login; ls")
                .ok(),
            "refresh=two"
        );
    });
}

#[test]
fn nothing_that_the_users_settings_hide_is_reopened() {
    let scene = &Scene::new(User::Ordinary);
    with_profile(scene);
    scene
        .outside("mkdir ~/.ssh private; touch ~/.ssh/config private/.env.example")
        .ok();
    scene.set(json!({"filesystem": {"denyRead": ["~/.ssh", "private"]}, "environment": {"deny": ["MINE_API_KEY"]}}));
    for act in [
        "cat ~/.ssh/config",
        "cat private/.env.example",
        "printenv MINE_API_KEY",
    ] {
        run(scene, "MINE_API_KEY=dummy", "", act).ok();
        run(scene, "MINE_API_KEY=dummy", "-s ../settings.json", act).fails();
    }
}

#[test]
fn the_login_page_opens_outside_and_can_call_back_and_no_other_page_opens() {
    let scene = &Scene::new(User::Ordinary);
    with_profile(scene);
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    scene.write(
        "../browser",
        format!(
            "#!/bin/sh\necho \"$1\" >> {}/opened; curl -s http://localhost:{port}/code",
            scene.base.display()
        ),
    );
    let browser = "chmod +x ../browser; BROWSER=$PWD/../browser";
    run(
        scene,
        browser,
        "",
        "xdg-open https://login.example.test/auth/../other",
    )
    .fails()
    .says("only the agent's login page");
    let url = format!(
        "https://login.example.test/auth?redirect_uri=http%3A%2F%2Flocalhost%3A{port}%2Fcode"
    );
    let wait = format!(
        "import socket, os; s = socket.create_server(('127.0.0.1', {port})); assert not os.system('$BROWSER {url}'); print(s.accept()[0].recv(9).decode())"
    );
    assert_eq!(
        run(scene, browser, "", &format!("python3 -c \"{wait}\"")).ok(),
        "GET /code"
    );
    assert_eq!(scene.read("../opened"), url + "\n");
}

#[test]
fn no_program_that_the_agent_can_write_is_taken_for_the_browser() {
    let scene = &Scene::new(User::Ordinary);
    with_profile(scene);
    scene.write("bin/xdg-open", "#!/bin/sh\ntouch ~/opened");
    let open = "$BROWSER https://login.example.test/auth";
    run(
        scene,
        "chmod +x bin/*; cp -r bin ..; BROWSER=$PWD/bin/xdg-open",
        "",
        open,
    )
    .fails()
    .says("no browser");
    run(
        scene,
        "",
        "",
        &format!("{open}?redirect_uri=https://a.test"),
    )
    .fails()
    .says("login page");
    assert!(!scene.has("../home/opened"));
    run(scene, "PATH=$PWD/../bin:$PATH", "", open).ok();
    integration::eventually("the page is opened", || scene.has("../home/opened"));
    scene.set(json!({"filesystem": {"denyRead": ["~/.mine"]}}));
    run(scene, "", "-s ../settings.json", "true")
        .exits(125)
        .says("your settings hide ~/.mine");
}
