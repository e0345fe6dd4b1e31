//! Answers a sandbox's questions through `approve --json`.

use serde_json::{Value, json};

use crate::{Scene, Talk};

/// It serves the sandbox that runs in the scene's working directory.
pub struct Approver(pub Talk);

impl Approver {
    pub fn start(scene: &Scene) -> Self {
        Self(Talk::start(scene.runtime().args(["approve", "--json"])))
    }

    /// Answers the next question, and gives it.
    pub fn answer(&mut self, answer: &str, wider: bool) -> Value {
        let question: Value = serde_json::from_str(&self.0.hear()).unwrap();
        self.0
            .say(&json!({"id": question["id"], "answer": answer, "wider": wider}).to_string());
        question
    }
}
