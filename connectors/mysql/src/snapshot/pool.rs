use std::sync::Mutex;

use pipeline_api::{Login, Result, lock};

use crate::client::session::Session;

pub struct SessionPool {
    pub login: Login,
    pub server: String,
    pub idle: Mutex<Vec<Session>>,
}

impl SessionPool {
    pub async fn session(&self) -> Result<Session> {
        let pooled = lock(&self.idle).pop();
        match pooled {
            Some(session) => Ok(session),
            None => Session::connect_to(&self.login, &self.server).await,
        }
    }

    pub fn release(&self, session: Session) {
        lock(&self.idle).push(session);
    }

    pub async fn close_idle_sessions(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        futures::future::join_all(idle.into_iter().map(Session::close)).await;
    }
}
