//! Keeps the sessions of finished reads for the next ones.

use std::sync::Mutex;

use pipeline_api::{Login, Result, lock};

use crate::client::Session;

pub struct SessionPool {
    pub(super) login: Login,
    /// The identity of the server that every session must reach.
    pub(super) server: String,
    idle: Mutex<Vec<Session>>,
}

impl SessionPool {
    pub fn new(login: Login, server: String) -> Self {
        Self { login, server, idle: Mutex::default() }
    }

    /// Takes an idle session, or opens a new one.
    pub async fn session(&self) -> Result<Session> {
        let idle = lock(&self.idle).pop();
        match idle {
            Some(session) => Ok(session),
            None => Session::connect_to(&self.login, &self.server).await,
        }
    }

    /// Takes back a session, which must have no transaction open and no answer under way. Any other must be dropped.
    pub fn release(&self, session: Session) {
        lock(&self.idle).push(session);
    }

    pub async fn close_idle_sessions(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        futures::future::join_all(idle.into_iter().map(Session::close)).await;
    }
}
