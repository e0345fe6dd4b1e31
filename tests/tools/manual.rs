//! The manual's examples work, and its list of keys is whole.

use integration::{Run, Scene, User, blocks};
use serde_json::Value;

const SETTINGS: &str = include_str!("../../docs/settings.md");
const PAGES: [&str; 6] = [
    SETTINGS,
    include_str!("../../docs/events.md"),
    include_str!("../../docs/recipes.md"),
    include_str!("../../docs/macos.md"),
    include_str!("../../docs/migrating.md"),
    include_str!("../../docs/protected-names.md"),
];

#[test]
fn the_commands_of_each_page_run_in_order() {
    for page in PAGES {
        let script: String = blocks(page, "sh").collect();
        assert!(!script.is_empty());
        Scene::new(User::Ordinary)
            .command("bash")
            .args(["-ec", &script])
            .run()
            .ok();
    }
}

#[test]
fn each_settings_file_in_the_manual_is_accepted() {
    let scene = Scene::new(User::Ordinary);
    let files: Vec<_> = PAGES
        .iter()
        .flat_map(|page| blocks(page, "jsonc"))
        .collect();
    assert!(!files.is_empty());
    for file in files {
        scene.write(&scene.settings, file);
        crate::policy::tool(&scene, "check", &[]).ok();
    }
}

#[test]
fn the_messages_in_the_manual_are_those_that_are_printed() {
    let scene = Scene::new(User::Ordinary);
    let shown = |page| blocks(page, "text").next().unwrap();
    scene.write("s.json", "{\n  \"network\": {\"allowedDomain\": []}\n}");
    scene
        .outside("srt -s s.json true")
        .exits(125)
        .says(shown(SETTINGS));

    if cfg!(target_os = "linux") {
        let script = "exec 2> /dev/null; curl https://a.test; /usr/bin/tee ~/.bashrc";
        let printed = scene.inside(script).stderr;
        let printed = printed
            .replace(scene.home.to_str().unwrap(), "/home/me")
            .replace("a.test", "example.com");
        // Which programs' paths are links differs from system to system.
        let without_program = |text: &str| {
            let (start, rest) = text.split_once(" by /").unwrap();
            start.to_owned() + rest.split_once(' ').unwrap().1
        };
        assert_eq!(without_program(&printed), without_program(shown(PAGES[1])));
    }
}

#[test]
fn the_mcp_recipe_starts_a_confined_server() {
    let scene = Scene::new(User::Ordinary);
    let config: Value = serde_json::from_str(blocks(PAGES[2], "json").next().unwrap()).unwrap();
    let server = &config["mcpServers"]["notes"];
    scene.write(
        "server.py",
        "open('notes/a', 'w'); print('wrote'); open('elsewhere', 'w')",
    );
    scene.mkdir("notes");
    let arguments = server["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap());
    let outcome = scene
        .command(server["command"].as_str().unwrap())
        .args(arguments)
        .run();
    assert_eq!(outcome.fails().says("elsewhere").stdout, "wrote\n");
}

#[test]
fn every_key_is_in_the_manual() {
    let scene = Scene::new(User::Ordinary);
    let schema: Value = serde_json::from_str(scene.runtime().arg("schema").run().ok()).unwrap();
    let mut pending = vec![&schema];
    while let Some(section) = pending.pop() {
        for (key, inner) in section["properties"].as_object().into_iter().flatten() {
            let named = [format!("{key}`"), format!("`{key}.")];
            assert!(named.iter().any(|form| SETTINGS.contains(form)), "{key}");
            pending.extend([inner, &inner["items"]]);
        }
    }
}
