//! `init`: a commented starting file for the project in the working directory.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const TEMPLATE: &str = include_str!("init.jsonc");

/// Each preset, and the files at the top of a project that call for it.
const SIGNS: [(&str, &[&str]); 6] = [
    ("npm", &["package.json"]),
    ("pip", &["pyproject.toml", "requirements.txt", "setup.py"]),
    ("cargo", &["Cargo.toml"]),
    ("go", &["go.mod"]),
    ("maven", &["pom.xml"]),
    ("github", &[".github"]),
];

#[derive(Debug, clap::Args)]
pub struct Init {
    /// The file to write, which must not exist
    #[arg(short, long, value_name = "FILE", default_value = ".srt-settings.json")]
    output: PathBuf,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let name = self.output.display();
        let created = OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(&self.output);
        if created
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        {
            bail!("{name} exists already; edit it, or name another file with --output");
        }
        created
            .and_then(|mut file| file.write_all(starting_file(Path::new(".")).as_bytes()))
            .with_context(|| format!("cannot write {name}"))?;
        eprintln!("Wrote {name}. Run a command under it with: srt --settings {name} COMMAND");
        Ok(())
    }
}

fn starting_file(project: &Path) -> String {
    let used = SIGNS
        .iter()
        .filter(|(_, signs)| signs.iter().any(|sign| project.join(sign).exists()));
    let presets: Vec<_> = used.map(|(preset, _)| preset).collect();
    let text = TEMPLATE.replace(r#""presets": []"#, &format!(r#""presets": {presets:?}"#));
    // Python's virtual environments are sometimes called that.
    if !project.join(".env/pyvenv.cfg").exists() {
        return text;
    }
    text.replace(r#""denyWrite": [".env"]"#, r#""denyWrite": []"#)
        .replace(r#""allowRead": ["#, r#""allowRead": [".env","#)
}
