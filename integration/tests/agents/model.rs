//! A model on loopback that runs a fixed list of shell commands, in each provider's dialect.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

/// What the model says once every command has run.
pub const DONE: &str = "all-done";

pub struct Model {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    commands: Vec<String>,
    /// The head and body of each request.
    requests: Vec<(String, String)>,
}

impl Model {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let model = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
        };
        let state = Arc::clone(&model.state);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        model
    }

    /// Has the next conversation run `commands`, and forgets the last. `REFUSALS` is the
    /// command that its instructions name.
    pub fn will_run(&self, commands: &[&str]) {
        *self.state.lock().unwrap() = State {
            commands: commands
                .iter()
                .rev()
                .map(|&command| command.to_owned())
                .collect(),
            requests: Vec::new(),
        };
    }

    /// All heads, and all bodies.
    pub fn heard(&self) -> (String, String) {
        self.state.lock().unwrap().requests.iter().cloned().unzip()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader
            .read_line(&mut head)
            .ok()
            .filter(|count| *count > 0)?;
    }
    let length = head
        .to_lowercase()
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    reader
        .take(length.unwrap_or(0))
        .read_to_string(&mut body)
        .ok()?;
    let (request, path) = (
        serde_json::from_str(&body).unwrap_or(Value::Null),
        head.split(' ').nth(1)?,
    );
    let tools = request["tools"].to_string();
    let tool = [
        "Bash",
        "bash",
        "exec_command",
        "shell_command",
        "run_shell_command",
    ]
    .into_iter()
    .find(|name| tools.contains(&format!(r#""name":"{name}""#)));
    let advised = body
        .split([' ', ','])
        .find(|word| word.ends_with("srt-refusals"));
    let mut state = state.lock().unwrap();
    let call = tool
        .and_then(|tool| {
            Some((
                tool,
                state
                    .commands
                    .pop()?
                    .replace("REFUSALS", advised.unwrap_or("false")),
            ))
        })
        .map(|(tool, command)| {
            (
                tool,
                if tool == "exec_command" {
                    json!({"cmd": command})
                } else {
                    json!({"command": command, "description": "a step"})
                },
            )
        });
    let id = format!("call_{}", state.requests.len());
    let events = match path {
        _ if path.contains("/messages") && request["stream"] == true => anthropic(&id, call),
        _ if path.contains("/responses") => responses(&id, call),
        _ if path.contains("/chat/completions") && request["stream"] == true => chat(&id, call),
        _ if path.contains(":streamGenerateContent") => gemini(call),
        _ => Vec::new(),
    };
    let named = |event: &Value| {
        event["type"]
            .as_str()
            .map_or(String::new(), |kind| format!("event: {kind}\n"))
            + &format!("data: {event}\n\n")
    };
    let (status, text) = (
        if events.is_empty() { 404 } else { 200 },
        String::from_iter(events.iter().map(named)),
    );
    state.requests.push((head, body));
    write!(stream, "HTTP/1.1 {status} -\r\ncontent-type: text/event-stream\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len()).ok()
}

type Call = Option<(&'static str, Value)>;

fn anthropic(id: &str, call: Call) -> Vec<Value> {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let (block, delta, stop) = match call {
        Some((name, input)) => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": DONE}),
            "end_turn",
        ),
    };
    vec![
        json!({"type": "message_start", "message": {"id": id, "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(id: &str, call: Call) -> Vec<Value> {
    let item = match call {
        Some((name, input)) => {
            json!({"type": "function_call", "call_id": id, "name": name, "arguments": input.to_string()})
        }
        None => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]})
        }
    };
    vec![
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": id}}),
    ]
}

fn chat(id: &str, call: Call) -> Vec<Value> {
    let (delta, stop) = match call {
        Some((name, input)) => (
            json!({"tool_calls": [{"index": 0, "id": id, "type": "function", "function": {"name": name, "arguments": input.to_string()}}]}),
            "tool_calls",
        ),
        None => (json!({"content": DONE}), "stop"),
    };
    [(delta, None), (json!({}), Some(stop))].map(|(delta, stop)| json!({"id": id, "object": "chat.completion.chunk", "model": "mock", "choices": [{"index": 0, "delta": delta, "finish_reason": stop}]})).into()
}

fn gemini(call: Call) -> Vec<Value> {
    let part = call.map_or(
        json!({"text": DONE}),
        |(name, input)| json!({"functionCall": {"name": name, "args": input}}),
    );
    vec![
        json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}),
    ]
}
