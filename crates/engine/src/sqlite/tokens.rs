//! Splits the statements in `sqlite_master`, for the few facts that no pragma gives.

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub text: &'a str,
    pub start: usize,
    /// How many parentheses are open around it. A parenthesis does not count itself.
    pub depth: usize,
}

impl Token<'_> {
    pub fn is(&self, keyword: &str) -> bool {
        self.text.eq_ignore_ascii_case(keyword)
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// A name or string without its quotes.
    pub fn unquoted(&self) -> String {
        let inner = || self.text.get(1..self.text.len() - 1).unwrap_or_default();
        match self.text.chars().next() {
            Some('[') => inner().to_owned(),
            Some(quote @ ('"' | '\'' | '`')) => inner().replace(&format!("{quote}{quote}"), &quote.to_string()),
            _ => self.text.to_owned(),
        }
    }
}

/// Leaves out spaces and comments.
pub fn split(sql: &str) -> Vec<Token<'_>> {
    let is_word = |letter: char| letter.is_ascii_alphanumeric() || "_$".contains(letter) || !letter.is_ascii();
    let (mut tokens, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    while let Some(first) = sql[start..].chars().next() {
        let rest = &sql[start..];
        let through = |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
        let (length, is_token) = match first {
            '-' if rest.starts_with("--") => (through("\n", 2), false),
            '/' if rest.starts_with("/*") => (through("*/", 2), false),
            '[' => (through("]", 1), true),
            '"' | '\'' | '`' => {
                let mut length = through(&rest[..1], 1);
                while rest[length..].starts_with(first) {
                    length = through(&rest[..1], length + 1);
                }
                (length, true)
            }
            _ if is_word(first) => (rest.find(|letter| !is_word(letter)).unwrap_or(rest.len()), true),
            _ => (1, !first.is_ascii_whitespace()),
        };
        depth = depth.saturating_sub(usize::from(first == ')'));
        if is_token {
            tokens.push(Token { text: &rest[..length], start, depth });
        }
        depth += usize::from(first == '(');
        start += length;
    }
    tokens
}

/// The items of the statement's first list in parentheses, and what follows the list.
pub fn list<'t, 'a>(tokens: &'t [Token<'a>]) -> (Vec<&'t [Token<'a>]>, &'t [Token<'a>]) {
    let open = tokens.iter().position(|token| token.is("(")).map_or(tokens.len(), |at| at + 1);
    let close = open + tokens[open..].iter().take_while(|token| token.depth > 0).count();
    let items = tokens[open..close].split(|token| token.depth == 1 && token.is(",")).collect();
    (items, tokens.get(close + 1..).unwrap_or_default())
}

/// Where `keywords` stand in a row.
pub fn find(tokens: &[Token<'_>], keywords: &[&str]) -> Option<usize> {
    tokens.windows(keywords.len()).position(|run| run.iter().zip(keywords).all(|(token, keyword)| token.is(keyword)))
}

/// The source of `tokens`, from the first to the last.
pub fn source<'a>(sql: &'a str, tokens: &[Token<'_>]) -> &'a str {
    tokens.first().zip(tokens.last()).map_or("", |(first, last)| &sql[first.start..last.end()])
}
