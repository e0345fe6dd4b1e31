//! A named sandbox that a test runs commands in.

use std::process::Command;

use crate::{Outcome, Run, Scene, binary};

/// It is deleted when this is dropped.
#[derive(Debug)]
pub struct Lasting<'a> {
    scene: &'a Scene,
    /// No other test's has it.
    pub name: String,
}

impl Scene {
    /// Starts a sandbox under the present settings, with more `flags`.
    #[track_caller]
    pub fn detach(&self, flags: &[&str]) -> Lasting<'_> {
        let name = self.base.file_name().unwrap().to_str().unwrap().to_owned();
        let lasting = Lasting { scene: self, name };
        assert_eq!(
            self.srt()
                .args(["--detach", "--name", &lasting.name])
                .args(flags)
                .run()
                .ok(),
            lasting.name
        );
        lasting
    }
}

impl Lasting<'_> {
    /// `srt --in NAME`, ready for more flags and a command.
    pub fn srt(&self) -> Command {
        let mut command = self.scene.command(binary("srt"));
        command.args(["--in", &self.name]);
        command
    }

    /// Runs a shell script in it.
    pub fn run(&self, script: &str) -> Outcome {
        self.srt().args(["sh", "-c", script]).run()
    }
}

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        self.scene
            .runtime()
            .args(["delete", "--force", &self.name])
            .run();
    }
}
