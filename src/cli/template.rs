//! The settings that `init` writes, and that `--agent` starts from.

use std::path::Path;

const TEMPLATE: &str = include_str!("template.jsonc");

/// Each preset, and the files at the top of a project that call for it.
const SIGNS: [(&str, &[&str]); 8] = [
    ("npm", &["package.json"]),
    (
        "pip",
        &[
            "pyproject.toml",
            "requirements.txt",
            "setup.py",
            ".pre-commit-config.yaml",
        ],
    ),
    ("cargo", &["Cargo.toml"]),
    ("go", &["go.mod"]),
    ("maven", &["pom.xml"]),
    (
        "gradle",
        &[
            "settings.gradle",
            "settings.gradle.kts",
            "build.gradle",
            "build.gradle.kts",
        ],
    ),
    ("dotnet", &["global.json", "Directory.Build.props"]),
    ("github", &[".github"]),
];

pub fn starting_file(project: &Path) -> String {
    let used = SIGNS
        .iter()
        .filter(|(_, signs)| signs.iter().any(|sign| project.join(sign).exists()));
    let presets: Vec<_> = used.map(|(preset, _)| preset).collect();
    let text = TEMPLATE.replace(r#""presets": []"#, &format!(r#""presets": {presets:?}"#));
    let text = text.replace(
        r#""record": true"#,
        &format!(r#""record": {}"#, cfg!(target_os = "linux")),
    );
    // Python's virtual environments are sometimes called that.
    if !project.join(".env/pyvenv.cfg").exists() {
        return text;
    }
    text.replace(r#""denyWrite": [".env"]"#, r#""denyWrite": []"#)
        .replace(r#""allowRead": ["#, r#""allowRead": [".env","#)
}
