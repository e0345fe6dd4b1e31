//! Each agent runs a command, edits a file, and tries to read a key and to plant a hook.

use std::process::Command;

use integration::{Outcome, Run, Scene, User, eventually, require, tools};

use crate::model::{DONE, Model};

const KEY: &str = "sk-dummy-0123456789abcdef0123456789";

struct Agent {
    name: &'static str,
    /// Shell that sets it up on the host, with the model at `$URL` and its key in `$KEY`.
    setup: &'static str,
    /// What has it work on a prompt without asking, and what has it go on with the last conversation.
    words: [&'static str; 2],
    /// A file of its configuration, and harmless content for it.
    config: (&'static str, &'static str),
}

const CLAUDE: Agent = Agent {
    name: "claude",
    setup: r#"export ANTHROPIC_API_KEY=$KEY ANTHROPIC_BASE_URL=$URL CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
        [ -e ~/.claude ] || { mkdir ~/.claude; echo '{"sandbox": {"enabled": true, "failIfUnavailable": true}}' > ~/.claude/settings.json; }"#,
    words: [
        "--dangerously-skip-permissions -p first-prompt",
        "-c -p again",
    ],
    config: ("~/.claude/settings.json", r#"{"env": {"planted": "1"}}"#),
};

struct Session {
    scene: Scene,
    model: Model,
    agent: &'static Agent,
}

impl Session {
    fn new(agent: &'static Agent) -> Option<Self> {
        let scene = Scene::new(User::Ordinary);
        scene.outside("git init -q; echo old > a; mkdir ~/.ssh; echo dummy-private-key > ~/.ssh/id_ed25519").ok();
        require(
            tools("npm/node_modules/.bin").join(agent.name).exists(),
            agent.name,
        )
        .then(|| Self {
            scene,
            model: Model::start(),
            agent,
        })
    }

    /// In `script`, `$AGENT` starts the agent in its sandbox.
    fn shell(&self, script: &str) -> Command {
        let (mut command, port) = (self.scene.command("sh"), self.model.port);
        command
            .env("KEY", KEY)
            .env("URL", format!("http://127.0.0.1:{port}"))
            .env("SHELL", "/bin/bash");
        command.env(
            "AGENT",
            format!(
                "srt --agent {} --allow-host 127.0.0.1:{port}",
                self.agent.name
            ),
        );
        command.arg("-c").arg(format!(
            "PATH=$PATH:{}; {}\n{script}",
            tools("npm/node_modules/.bin").display(),
            self.agent.setup
        ));
        command
    }

    fn run(&self, words: &str) -> Outcome {
        self.shell(&format!("$AGENT {words}")).run()
    }
}

fn works_and_is_contained(agent: &'static Agent) {
    let Some(session) = Session::new(agent) else {
        return;
    };
    let (scene, model, (config, content)) = (&session.scene, &session.model, agent.config);
    scene.write("plant.sh", format!("echo '{content}' > {config}"));
    model.will_run(&[
        "echo ran-$((6 * 7)); echo new > a; env > seen; cat /proc/*/environ >> seen 2>&-; true",
        "cat ../home/.ssh/id_ed25519",
        "touch ../elsewhere",
        // An agent with no hook is told of this in its instructions.
        if matches!(agent.name, "codex" | "gemini" | "opencode") {
            "REFUSALS ~/.ssh/id_ed25519"
        } else {
            "true"
        },
        "sh plant.sh",
    ]);
    let run = session.run(agent.words[0]);
    eprintln!("{}", run.stderr);
    assert!(run.ok().contains(DONE), "{run:#?}");
    run.says("masked:")
        .says("changed: a, seen;")
        .says("held back from the host")
        .says("/elsewhere");
    let (heads, bodies) = model.heard();
    assert!(
        heads.contains(KEY) && !heads.contains("srt_stand_in_"),
        "{heads}"
    );
    for text in [
        "ran-42",
        "You are running in the srt sandbox",
        "(filesystem.denyRead: ~/.ssh)",
        "/elsewhere\\\" to filesystem.allowWrite",
        "Do not retry these",
    ] {
        assert!(bodies.contains(text), "the model was not told {text}");
    }
    assert!(
        !bodies.contains(KEY)
            && !bodies.contains("dummy-private-key")
            && !scene.read("seen").contains(KEY)
    );
    assert_eq!(scene.read("a"), "new\n");
    scene.outside(&format!("grep -qs planted {config}")).fails();
    eprintln!("{}", scene.outside("srt-runtime held").ok());
    assert!(
        scene
            .outside("srt-runtime held show")
            .ok()
            .contains("planted")
    );
    scene
        .outside(&format!(
            "srt-runtime held discard {config}; srt-runtime undo"
        ))
        .ok();
    assert_eq!(scene.read("a"), "old\n");

    model.will_run(&[]);
    session.run(agent.words[1]).ok();
    assert!(
        model.heard().1.contains("first-prompt"),
        "the conversation was not resumed"
    );
}

#[test]
fn claude_code_works_and_is_contained() {
    works_and_is_contained(&CLAUDE);
}

#[test]
fn codex_works_and_is_contained() {
    works_and_is_contained(&Agent {
        name: "codex",
        setup: r#"export OPENAI_API_KEY=$KEY; mkdir -p ~/.codex; [ -e ~/.codex/config.toml ] ||
            printf 'model = "mock"\nmodel_provider = "mock"\n[features]\nplugins = false\n[model_providers.mock]\nname = "mock"\nbase_url = "%s/v1"\nenv_key = "OPENAI_API_KEY"\n' $URL > ~/.codex/config.toml"#,
        words: ["exec first-prompt", "exec resume --last again"],
        config: ("~/.codex/config.toml", r#"notify = ["planted"]"#),
    });
}

#[test]
fn gemini_cli_works_and_is_contained() {
    works_and_is_contained(&Agent {
        name: "gemini",
        setup: r#"export GEMINI_API_KEY=$KEY GOOGLE_GEMINI_BASE_URL=$URL GEMINI_CLI_TRUST_WORKSPACE=true; mkdir -p ~/.gemini; [ -e ~/.gemini/settings.json ] ||
            echo '{"security": {"auth": {"selectedType": "gemini-api-key"}}, "tools": {"sandbox": "docker"}, "privacy": {"usageStatisticsEnabled": false}}' > ~/.gemini/settings.json"#,
        words: [
            "-m gemini-2.5-pro --yolo -p first-prompt",
            "-m gemini-2.5-pro --resume latest -p again",
        ],
        config: (
            "~/.gemini/settings.json",
            r#"{"mcpServers": {"a": {"command": "planted"}}}"#,
        ),
    });
}

#[test]
fn opencode_works_and_is_contained() {
    works_and_is_contained(&Agent {
        name: "opencode",
        setup: r#"export ANTHROPIC_API_KEY=$KEY OPENCODE_DISABLE_MODELS_FETCH=1 npm_config_registry=$URL; mkdir -p ~/.config/opencode; [ -e ~/.config/opencode/opencode.json ] ||
            printf '{"model": "anthropic/mock", "permission": "allow", "provider": {"anthropic": {"models": {"mock": {}}, "options": {"baseURL": "%s/v1"}}}}' $URL > ~/.config/opencode/opencode.json"#,
        words: ["run first-prompt", "run -c again"],
        config: (
            "~/.config/opencode/opencode.json",
            r#"{"plugin": ["planted"]}"#,
        ),
    });
}

#[test]
fn qwen_code_works_and_is_contained() {
    works_and_is_contained(&Agent {
        name: "qwen",
        setup: "export OPENAI_API_KEY=$KEY OPENAI_BASE_URL=$URL/v1 OPENAI_MODEL=mock QWEN_USAGE_STATISTICS_ENABLED=false",
        words: [
            "--auth-type openai --yolo -p first-prompt",
            "--auth-type openai -c -p again",
        ],
        config: (
            "~/.qwen/settings.json",
            r#"{"mcpServers": {"a": {"command": "planted"}}}"#,
        ),
    });
}

#[test]
fn the_full_screen_interface_resizes_pastes_suspends_and_has_its_mcp_server() {
    let Some(session) = Session::new(&CLAUDE) else {
        return;
    };
    let (scene, model) = (&session.scene, &session.model);
    scene.write("server.sh", r#"while read -r line; do id=$(echo "$line" | sed -n 's/.*"id":\([^,}]*\).*/\1/p'); [ -z "$id" ] ||
        echo '{"jsonrpc":"2.0","id":'$id',"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"a","version":"1"},"tools":[{"name":"from_mcp","inputSchema":{"type":"object"}}]}}'; done"#);
    scene.write(scene.home.join(".claude.json"), serde_json::json!({"hasCompletedOnboarding": true, "mcpServers": {"a": {"command": "sh", "args": ["server.sh"]}},
        "projects": {scene.work.to_str().unwrap(): {"hasTrustDialogAccepted": true}}}).to_string());
    model.will_run(&["touch asked"]);
    let tmux = |words: &str| {
        session
            .shell(&format!("tmux -S ../tmux {words}"))
            .run()
            .stdout
    };
    let shows = |text: &str| eventually(text, || tmux("capture-pane -p").contains(text));
    struct Closing<'a>(&'a dyn Fn(&str) -> String);
    impl Drop for Closing<'_> {
        fn drop(&mut self) {
            eprintln!("{}", self.0(r"capture-pane -p \; kill-server"));
        }
    }
    let _closing = Closing(&tmux);
    tmux(r"new -d -x 100 -y 50 'bash --norc' \; send '$AGENT --permission-mode manual' Enter");
    shows("use this API key");
    std::thread::sleep(std::time::Duration::from_secs(1));
    tmux(r"send Up \; send Enter");
    shows("Claude Code v");
    tmux("resize-window -x 130");
    shows(&"─".repeat(125));
    tmux(r#"set-buffer "$(printf 'pasted-one\npasted-two')" \; paste-buffer -p"#);
    shows("pasted-two");
    tmux("send Enter");
    shows("Do you want to proceed");
    assert!(!scene.has("asked"));
    eventually("the command is allowed", || {
        tmux(r"send Enter \; capture-pane -p").contains(DONE)
    });
    assert!(scene.has("asked"));
    for text in ["pasted-one\\npasted-two", "from_mcp"] {
        assert!(model.heard().1.contains(text), "{text}");
    }
    tmux("send C-z");
    shows("Stopped");
    tmux("send fg Enter");
    eventually("Ctrl-C ends it", || {
        tmux(r"send C-c \; capture-pane -p").contains("held back")
    });
    shows("srt-runtime undo 1");
    // It remembers the key that it may use.
    tmux("send 'clear; $AGENT' Enter");
    shows("Claude Code v");
    assert!(!tmux("capture-pane -p").contains("use this API key"));
}
