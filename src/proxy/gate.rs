//! What all connections of one proxy share.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use config_translator::policy::network::{HostName, NetworkPolicy, Parents};
use tokio::sync::{Mutex, OnceCell, watch};
use tokio::task::spawn_blocking;

use super::Options;
use super::dns::PlaceholderAddresses;
use super::limits::Limits;
use super::relay::Relay;
use super::upstream::Resolver;
use crate::Asker;

const MAX_ANSWERS: usize = 4096;

type Answers = HashMap<(HostName, u16), Rc<OnceCell<bool>>>;

pub struct Gate {
    pub rules: watch::Receiver<NetworkPolicy>,
    pub parents: Parents,
    pub resolver: Resolver,
    pub placeholders: RefCell<PlaceholderAddresses>,
    pub relay: Relay,
    pub limits: Limits,
    /// How many connections have their TLS opened.
    pub opened: Cell<u32>,
    /// Locked for each question, since the callback takes a thread and may ask a person.
    ask: Option<Mutex<Asker>>,
    /// The callback's answers, and the rules under which it gave them.
    answers: RefCell<(Answers, watch::Receiver<NetworkPolicy>)>,
}

impl Gate {
    pub fn new(rules: watch::Receiver<NetworkPolicy>, options: Options) -> Self {
        Self {
            parents: options.parents,
            resolver: Resolver::new(options.names),
            placeholders: RefCell::default(),
            relay: Relay::default(),
            limits: Limits::new(),
            opened: Cell::new(0),
            ask: options.ask.map(Mutex::new),
            answers: RefCell::new((Answers::new(), rules.clone())),
            rules,
        }
    }

    pub fn policy(&self) -> NetworkPolicy {
        self.rules.borrow().clone()
    }

    /// The name that `host` stands in for, or else `host`.
    pub fn reveal(&self, host: HostName) -> HostName {
        let name = host
            .address()
            .and_then(|a| self.placeholders.borrow().name(a));
        name.unwrap_or(host)
    }

    pub fn can_ask(&self) -> bool {
        self.ask.is_some()
    }

    /// Asks the callback, once for each host and port until the rules change.
    pub async fn ask(&self, host: &HostName, port: u16) -> bool {
        let Some(ask) = &self.ask else { return false };
        let answer = {
            let (answers, rules) = &mut *self.answers.borrow_mut();
            if rules.borrow_and_update().has_changed() || answers.len() >= MAX_ANSWERS {
                answers.clear();
            }
            Rc::clone(answers.entry((host.clone(), port)).or_default())
        };
        let question = || async {
            let turn = ask.lock().await;
            let (ask, host) = (Arc::clone(&turn), host.clone());
            spawn_blocking(move || ask(&host, port))
                .await
                .unwrap_or(false)
        };
        *answer.get_or_init(question).await
    }
}
