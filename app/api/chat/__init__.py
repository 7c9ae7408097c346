"""What chat, Responses and Messages share: content, tools and reasoning."""
