//! What `init`'s settings keep from a command, and that the tools which own those files still work.

use integration::{Outcome, Scene, User, each_user};

/// Each holds the word `hunter2`.
const SECRETS: [(&str, &str); 22] = [
    (".env", "A=hunter2"),
    (".env.local", "A=hunter2"),
    ("apps/web/api/.env.production", "A=hunter2"),
    ("~/.claude/.credentials.json", r#"{"token": "hunter2"}"#),
    ("~/.claude.json", r#"{"primaryApiKey": "hunter2"}"#),
    ("~/.codex/auth.json", r#"{"OPENAI_API_KEY": "hunter2"}"#),
    ("~/.gemini/oauth_creds.json", r#"{"token": "hunter2"}"#),
    ("~/.bash_history", "export A=hunter2"),
    ("~/.local/share/fish/fish_history", "- cmd: echo hunter2"),
    ("~/.ssh/id_ed25519", "hunter2"),
    ("~/.git-credentials", "https://me:hunter2@git.test"),
    ("~/.netrc", "machine a.test login me password hunter2"),
    ("~/.pypirc", "[pypi]\npassword = $a\"b hunter2"),
    (
        "~/.npmrc",
        "registry=https://npm.test:4873/\n//npm.test:4873/:_authToken=hunter2\n\
         @a:registry=https://me:hunter2@a.test/\n//b.test/:_authToken=${B}",
    ),
    (
        "~/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:a@hunter2@pip.test/simple\nfind-links = https://hunter2@b.test",
    ),
    (
        "~/.cargo/credentials.toml",
        "[registry]\ntoken = \"Bearer hunter2\"",
    ),
    (
        "~/.m2/settings.xml",
        "<password>hunter2</password><password><![CDATA[hunter2]]></password>",
    ),
    ("~/.gradle/gradle.properties", "repoPassword=hunter2"),
    (
        "~/.config/gh/hosts.yml",
        "github.com:\n    oauth_token: hunter2\n    user: me\n    git_protocol: ssh",
    ),
    (
        "~/.aws/credentials",
        "[default]\naws_secret_access_key = hunter2\naws_session_token=hunter2",
    ),
    (
        "~/.docker/config.json",
        r#"{"auths": {"a.test": {"auth": "hunter2"}}}"#,
    ),
    (
        "~/.kube/config",
        "users:\n- user:\n    client-key-data: hunter2\n    token: \"hunter2\"",
    ),
];

fn write(scene: &Scene, path: &str, text: &str) {
    match path.strip_prefix("~/") {
        Some(rest) => scene.write(scene.home.join(rest), text),
        None => scene.write(path, text),
    }
}

fn furnish(scene: &Scene) {
    for (path, text) in SECRETS {
        write(scene, path, &format!("{text}\n"));
    }
    scene.outside("srt-runtime init").ok();
}

fn under_init(scene: &Scene, script: &str) -> Outcome {
    scene.outside(&format!("srt -s .srt-settings.json sh -c '{script}'"))
}

#[test]
fn no_secret_can_be_read_and_examples_can() {
    each_user(|scene| {
        for path in [".env.example", "a/.env.local.sample", "node_modules/a/.env"] {
            write(scene, path, "A=\n");
        }
        furnish(scene);
        let paths = SECRETS.map(|(path, _)| path).join(" ");
        let search = format!("grep -ls hunter2 {paths}; true");
        assert_eq!(scene.outside(&search).ok().lines().count(), SECRETS.len());
        assert_eq!(under_init(scene, &search).ok(), "");
        let examples = "cat .env.example a/.env.local.sample node_modules/a/.env";
        assert_eq!(under_init(scene, examples).ok(), "A=\nA=\nA=");
    });
}

#[test]
fn tools_start_with_the_settings_that_they_have_outside() {
    let scene = Scene::new(User::Ordinary);
    write(&scene, "~/.ssh/config", "Host w\n  HostName ssh.test\n");
    write(&scene, "~/.config/gh/config.yml", "version: \"1\"\n");
    furnish(&scene);
    for (command, expected) in [
        ("npm config get registry", "https://npm.test:4873/"),
        ("grep b.test ~/.npmrc", "_authToken=${B}"),
        ("python3 -m pip config list", "@pip.test/simple"),
        ("gh config get -h github.com git_protocol", "ssh"),
        ("ssh -F ~/.ssh/config -G w", "hostname ssh.test"),
    ] {
        let outcome = under_init(&scene, command);
        assert!(outcome.ok().contains(expected), "{outcome:?}");
    }
}

#[test]
fn a_file_without_a_secret_and_a_virtual_environment_are_read_in_silence() {
    let scene = Scene::new(User::Ordinary);
    write(&scene, "~/.npmrc", "fund=false\n");
    write(&scene, ".env/pyvenv.cfg", "home = /usr\n");
    scene.outside("srt-runtime init").ok();
    let outcome = under_init(&scene, "cat ~/.npmrc .env/pyvenv.cfg && mkdir .env/lib");
    assert_eq!(outcome.ok(), "fund=false\nhome = /usr");
    assert_eq!(outcome.stderr, "");
}
