//! A preset is all that its tool needs, with a mock in place of the tool's usual host.

use integration::hosts::SERVER;
use serde_json::json;

use crate::rig::{Rig, rigged_once};

/// `script` needs both the host and the cache that `preset` opens, and nothing more.
#[track_caller]
fn only_with_preset(rig: &Rig<'_>, preset: &str, host: &str, script: &str) {
    rig.net.point(host, &[SERVER.into()]);
    rig.allow(&[]).sh(script).fails();
    assert!(rig.net.seen().requests.is_empty());
    rig.outside("rm -rf ~/.m2 ~/go ~/.cache").ok();
    let files = json!({"allowWrite": ["."]});
    rig.set(json!({"filesystem": files, "network": {"allowedDomains": [host]}}));
    rig.sh(script).fails();
    rig.set(json!({"filesystem": files, "presets": [preset]}));
    rig.sh(script).ok();
}

#[test]
fn go_downloads_a_module_into_its_cache() {
    const HOST: &str = "proxy.golang.org";
    rigged_once(|rig| {
        if !rig.has_program("go") || !rig.has_program("python3") {
            return;
        }
        let manifest = "module a.test/m\n";
        rig.write("a.test/m@v1.0.0/go.mod", manifest);
        rig.write("a.test/m@v1.0.0/m.go", "package m\nconst A = 1\n");
        let pack = r#"import sys, zipfile
with zipfile.ZipFile("m.zip", "w") as out: [out.write(name) for name in sys.argv[1:]]"#;
        rig.outside(&format!("python3 -c '{pack}' a.test/*/* && rm -r a.test"))
            .ok();
        let version = format!("{HOST}/a.test/m/@v/v1.0.0");
        let archive = std::fs::read(rig.work.join("m.zip")).unwrap();
        rig.net.publish(&format!("{version}.zip"), archive);
        rig.net.publish(&format!("{version}.mod"), manifest);
        rig.net
            .publish(&format!("{version}.info"), r#"{"Version": "v1.0.0"}"#);
        rig.write("go.mod", "module c\ngo 1.19\nrequire a.test/m v1.0.0\n");
        rig.write("c.go", "package c\nimport \"a.test/m\"\nconst B = m.A\n");
        // A mock cannot sign for the checksum database. go leaves its cache read-only.
        let script = "GOSUMDB=off go build -mod=mod -modcacherw";
        only_with_preset(rig, "go", HOST, script);
        let module = "test -f ~/go/pkg/mod/a.test/m@v1.0.0/m.go";
        rig.sh(module).ok();
        rig.outside(module).fails();
    });
}

#[test]
fn maven_downloads_a_parent_into_its_repository() {
    const HOST: &str = "repo.maven.apache.org";
    let project =
        |rest: &str| format!("<project><modelVersion>4.0.0</modelVersion>{rest}</project>");
    let parent = "<groupId>g</groupId><artifactId>p</artifactId><version>1</version>";
    rigged_once(|rig| {
        if !rig.has_program("mvn") {
            return;
        }
        let published = project(&format!("{parent}<packaging>pom</packaging>"));
        rig.net
            .publish(&format!("{HOST}/maven2/g/p/1/p-1.pom"), published);
        let child = format!("<parent>{parent}</parent><artifactId>c</artifactId>");
        rig.write("pom.xml", project(&child));
        rig.write("none.xml", "<settings/>");
        let ca = rig.net.ca.display();
        let import = "-importcert -noprompt -keystore trust -storepass unused";
        rig.outside(&format!("keytool -J-XX:-UsePerfData {import} -file {ca}"))
            .ok();
        // Java takes the home folder from the user database, and not from HOME.
        let script = r#"MAVEN_OPTS="-Duser.home=$HOME -XX:TieredStopAtLevel=1
            -Djavax.net.ssl.trustStore=trust -Djavax.net.ssl.trustStorePassword=unused" \
            mvn -q -B -U -gs none.xml validate"#;
        only_with_preset(rig, "maven", HOST, script);
        let parent = "test -f ~/.m2/repository/g/p/1/p-1.pom";
        rig.sh(parent).ok();
        rig.outside(parent).fails();
    });
}
