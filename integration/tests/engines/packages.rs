//! Each way of installing gives an `srt` that does the main job, away from the checkout.

use std::path::Path;
use std::process::Command;

use integration::engines::{Machine, with_machine};
use integration::{Run, binary};

fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Takes away the binaries that the machine came with, and makes `/usr` and dpkg's records its own.
fn make_bare(machine: &Machine<'_>) {
    let script = "umount /usr/local/bin; mkdir usr usr-work
        mount -t overlay -o lowerdir=/usr,upperdir=$PWD/usr,workdir=$PWD/usr-work overlay /usr
        rm -f /usr/local/bin/srt /usr/local/bin/srt-runtime /usr/bin/srt /usr/bin/srt-runtime
        mkdir -p /var/lib/dpkg/updates /var/lib/dpkg/info; touch /var/lib/dpkg/status";
    machine.sh(script).ok();
}

fn does_the_main_job(machine: &Machine<'_>, prefix: &str) {
    let script = r#"mkdir -p ~/work; cd ~/work; command -v srt
        echo '{"network": {"allowedDomains": ["allowed.test"]}, "filesystem": {"allowWrite": ["."]}}' >~/.srt-settings.json
        srt sh -c 'curl -fs allowed.test; curl -fs denied.test; touch file && echo inside; touch ../file || echo refused'
        srt-runtime doctor | tail -n 1"#;
    let wanted = format!(
        "{prefix}/bin/srt\nhello from allowed.test\ninside\nrefused\nA sandbox can run here."
    );
    assert_eq!(machine.as_tester("sh -ec").arg(script).run().ok(), wanted);
}

#[test]
fn the_deb_and_the_tarball_install_what_runs_and_can_be_removed() {
    with_machine(&["curl", "dpkg-shlibdeps", "jq"], |machine| {
        let mut package = Command::new(project().join("hack/package"));
        package
            .env("SRT_PACKAGE_OFFLINE", "1")
            .arg("--binaries")
            .arg(binary("srt").parent().unwrap())
            .arg(&machine.folder)
            .run()
            .ok();
        make_bare(machine);

        // The empty records lack libc. The file marks an AppArmor that needs the profile.
        machine.sh("install -D /dev/null /etc/apparmor.d/abi/4.0; dpkg --force-depends --path-include '*' --install ./*.deb").ok();
        does_the_main_job(machine, "/usr");
        for (file, text) in [
            ("/usr/share/man/man1/srt.1.gz", "settings"),
            ("/usr/share/man/man1/srt-runtime-doctor.1.gz", "json"),
            ("/usr/share/bash-completion/completions/srt", "settings"),
            ("/usr/share/doc/srt-runtime/third-party.gz", "Mozilla"),
            ("/etc/apparmor.d/srt-runtime", "userns"),
            (
                "/etc/containers/containers.conf.d/srt.conf",
                "/usr/bin/srt-runtime",
            ),
        ] {
            machine.sh(&format!("zgrep -q {text} {file}")).ok();
        }
        machine.sh("dpkg --purge srt-runtime; test ! -e /usr/bin/srt -a ! -L /etc/apparmor.d/srt-runtime").ok();

        machine
            .sh("tar -C /usr/local --strip-components 1 --keep-directory-symlink -xf ./*.tar.gz")
            .ok();
        does_the_main_job(machine, "/usr/local");
    });
}

#[test]
#[ignore = "builds the last commit from nothing, which takes minutes"]
fn cargo_installs_it_from_git() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let mut cargo = Command::new("cargo");
    cargo.args([
        "install",
        "--locked",
        "--debug",
        "--git",
        &format!("file://{}", project().display()),
        "srt-runtime",
        "--root",
    ]);
    cargo
        .arg(folder.path())
        .current_dir(folder.path())
        .run()
        .ok();
    with_machine(&["curl"], |machine| {
        make_bare(machine);
        machine
            .sh(&format!(
                "cp {}/bin/* /usr/local/bin",
                folder.path().display()
            ))
            .ok();
        does_the_main_job(machine, "/usr/local");
    });
}
