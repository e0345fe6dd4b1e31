//! The README and the pages on Linux are true.

use std::path::Path;
use std::process::Command;

use integration::{Run, Scene, User, blocks};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn page(path: &str) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

#[test]
fn the_readmes_example_prints_what_it_shows() {
    let (scene, readme) = (Scene::new(User::Ordinary), page("README.md"));
    scene.write("examples/settings.json", page("examples/settings.json"));
    let session = blocks(&readme, "console").next().unwrap();
    let (command, shown) = session
        .split_once(" && ")
        .unwrap()
        .1
        .split_once('\n')
        .unwrap();
    let printed = scene
        .outside(command)
        .stderr
        .replace(scene.work.to_str().unwrap(), "…");
    assert_eq!(printed, shown);
    assert!(scene.has("notes"));
    scene.write(&scene.settings, blocks(&readme, "jsonc").next().unwrap());
    scene.inside("true").ok();
}

#[test]
fn the_commands_of_each_page_run() {
    for (name, ending) in [
        ("docs/files.md", "refused\nrefused"),
        ("docs/git.md", "refused"),
        ("docs/hosts.md", "nested"),
        ("docs/lasting.md", "</html>"),
        ("docs/undo.md", "mine"),
    ] {
        let script = blocks(&page(name), "sh").collect::<String>();
        let outcome = Scene::new(User::Ordinary).outside(&format!("set -e\n{script}"));
        assert!(outcome.ok().ends_with(ending), "{outcome:?}");
    }
}

#[test]
fn each_promise_names_a_test_that_exists() {
    let security = page("docs/security.md");
    let rows = security
        .lines()
        .filter_map(|line| line.strip_suffix("` |")?.rsplit_once("| `"));
    let names: Vec<_> = rows.flat_map(|(_, tests)| tests.split("`, `")).collect();
    assert!(names.len() > 40);
    for name in names {
        let mut search = Command::new("grep");
        search
            .current_dir(ROOT)
            .args(["-rqF", &format!("fn {name}("), "integration/tests", "tests"])
            .run()
            .ok();
    }
}

#[test]
fn each_link_between_pages_leads_somewhere() {
    let pages = std::fs::read_dir(Path::new(ROOT).join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for path in pages.chain([Path::new(ROOT).join("README.md")]) {
        let text = std::fs::read_to_string(&path).unwrap();
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(
                path.with_file_name(target).exists(),
                "{}: {target}",
                path.display()
            );
        }
    }
}
