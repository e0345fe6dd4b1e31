//! git over ssh, and signed commits, with the key in an agent outside.

use std::net::{TcpListener, TcpStream};

use integration::{Outcome, Scene, Talk, User, eventually, require};
use serde_json::{Value, json};

struct Rig {
    scene: Scene,
    ports: [u16; 2],
    _daemons: Vec<Talk>,
}

impl Rig {
    /// Two servers, `one` and `two`, that take the user's key. sshd needs root to serve another user.
    fn new(user: User, host_key: &str) -> Option<Self> {
        require(
            rustix::process::geteuid().is_root() && std::path::Path::new("/usr/sbin/sshd").exists(),
            "root and sshd",
        )
        .then_some(())?;
        let (scene, root) = (Scene::new(user), Scene::new(User::Root));
        let ports = [(); 2]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|listener| listener.local_addr().unwrap().port());
        scene.outside("mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id; git init -qb main; git commit -q --allow-empty -m one
            git config --global gpg.format ssh; git config --global user.signingkey ~/.ssh/id.pub; git config --global core.sshCommand \"ssh -F $HOME/.ssh/config\"").ok();
        let mut daemons = vec![Talk::start(
            scene.command("ssh-agent").args(["-D", "-a", "../agent"]),
        )];
        for (name, port) in ["one", "two"].into_iter().zip(ports) {
            let (base, home) = (scene.base.display(), scene.home.display());
            scene.outside(&format!(r#"git init -q --bare ../{name}.git; ssh-keygen -qt {host_key} -N '' -f ../{name}; echo "[localhost]:{port} $(cat ../{name}.pub)" >> ~/.ssh/known_hosts
                printf 'Host {name}\n HostName localhost\n Port {port}\n User root\n BatchMode yes\n IdentitiesOnly yes\n IdentityFile {home}/.ssh/id\n UserKnownHostsFile {home}/.ssh/known_hosts\n' >> ~/.ssh/config"#)).ok();
            let options = [
                format!("AuthorizedKeysFile={home}/.ssh/id.pub"),
                format!("ForceCommand=git -c 'safe.directory=*' receive-pack {base}/{name}.git"),
                "StrictModes=no".into(),
                "ListenAddress=127.0.0.1".into(),
                "PidFile=none".into(),
            ];
            let mut sshd = root.command("unshare");
            // Its folder for separating privileges is made in a mount namespace of its own.
            sshd.current_dir("/").args(["-m", "sh", "-c", r#"mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd; exec /usr/sbin/sshd "$@""#, "-"]);
            sshd.args([
                "-D",
                "-f",
                "/dev/null",
                "-p",
                &port.to_string(),
                "-h",
                &format!("{base}/{name}"),
            ])
            .args(options.map(|option| format!("-o{option}")));
            daemons.push(Talk::start(&mut sshd));
            eventually("sshd listens", || {
                TcpStream::connect(("127.0.0.1", port)).is_ok()
            });
        }
        eventually("the agent listens", || scene.has("../agent"));
        scene
            .outside("SSH_AUTH_SOCK=../agent ssh-add -q ~/.ssh/id")
            .ok();
        Some(Self {
            scene,
            ports,
            _daemons: daemons,
        })
    }

    fn run(&self, agent: Value, script: &str) -> Outcome {
        self.scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/.ssh/id"]}, "credentials": if agent.is_null() { json!({}) } else { json!({"sshAgent": agent}) },
            "network": {"allowedDomains": self.ports.map(|port| format!("localhost:{port}"))}}));
        self.scene.write("../script", script);
        self.scene.outside("export REAL=$(realpath ../agent); SSH_AUTH_SOCK=$REAL srt -s ../settings.json sh -e ../script")
    }
}

#[test]
fn git_pushes_to_a_listed_host_and_to_no_other() {
    for (user, host_key) in [
        (User::Ordinary, "ed25519"),
        (User::Root, "ecdsa"),
        (User::Ordinary, "rsa"),
    ] {
        let Some(rig) = Rig::new(user, host_key) else {
            return;
        };
        let [one, two] = rig.ports.map(|port| format!("localhost:{port}"));
        rig.run(Value::Null, "git push one:a main")
            .fails()
            .says("set credentials.sshAgent");
        rig.run(json!({"hosts": [one]}), "git push -q one:a main")
            .ok();
        rig.run(json!({"hosts": [one]}), "git push two:a main")
            .fails()
            .says(&format!(r#"add "{two}" to credentials.sshAgent.hosts"#));
        assert!(
            rig.scene.has("../one.git/refs/heads/main")
                && !rig.scene.has("../two.git/refs/heads/main")
        );
        rig.scene.outside("ssh-keygen -qHf ~/.ssh/known_hosts").ok();
        rig.run(
            json!({"hosts": [one, "example.test"]}),
            "git push two:a main",
        )
        .fails()
        .says("is not listed");
        rig.run(json!({"hosts": ["localhost"]}), "git push -q two:a main")
            .ok();
        rig.scene
            .outside("sed 's/^/@revoked * /' ../one.pub > ~/.ssh/known_hosts2")
            .ok();
        rig.run(json!({"hosts": ["localhost"]}), "git push one:a main")
            .fails();
    }
}

#[test]
fn commits_are_signed_if_that_is_set_and_all_else_is_refused() {
    let Some(rig) = Rig::new(User::Ordinary, "ed25519") else {
        return;
    };
    let (signs, commit) = (
        json!({"hosts": ["localhost"], "signCommits": true}),
        "git commit -qS --allow-empty -m two",
    );
    rig.run(json!({}), commit)
        .fails()
        .says("set credentials.sshAgent.signCommits to true");
    assert!(
        rig.run(signs.clone(), &format!("{commit}; ssh-add -L"))
            .ok()
            .starts_with("ssh-ed25519 ")
    );
    rig.scene.outside("echo \"* $(cat ~/.ssh/id.pub)\" > signers; git -c gpg.ssh.allowedSignersFile=signers verify-commit HEAD").ok();
    for act in [
        "cat ~/.ssh/id",
        "SSH_AUTH_SOCK=$REAL ssh-add -l",
        "echo a | ssh-keygen -Y sign -n file -f ~/.ssh/id.pub",
        "ssh-add -T ~/.ssh/id.pub",
        "echo >> ~/.ssh/known_hosts",
        "ssh-add -D",
    ] {
        let refused = rig.run(signs.clone(), act);
        assert!(
            refused.fails().stderr.contains("srt: the sandbox refused") || act.starts_with("cat"),
            "{refused:?}"
        );
        rig.scene
            .outside(&format!(
                "export REAL=../agent SSH_AUTH_SOCK=../agent; {act}"
            ))
            .ok();
    }
}
