// Makes a job's changes in its view.
#pragma once

#include "harness/isolation/view.h"

namespace gradparity::isolation {

// No function changes a real file outside our own folders, or returns the path of one for the job to write to. Each
// throws std::system_error with the code that the kernel would have given, so real permissions still hold.
class ViewEditor {
 public:
  explicit ViewEditor(const View& view) : view_(view), stores_(view.stores()) {}

  // Where the kernel finds something that exists, to read it.
  std::string place_to_read(const Node& node) const;

  // Where to make a file, folder or link whose name is free.
  std::string place_to_create(const Node& node) const;

  // Where to bind a socket whose name is free.
  std::string place_to_bind(const Node& node) const;

  // The job's own copy of a regular file, which is made now if need be. An emptied one needs no content.
  std::string own_copy(const Node& file, bool emptied) const;

  // The shadow of a folder in which the job may make or remove entries.
  std::string writable_folder(const Node& folder) const;

  void remove(const Node& node, bool as_folder) const;
  void rename(const Node& from, const Node& to) const;
  void link(const Node& from, const Node& to) const;

 private:
  Node folder_of(const Node& node) const { return view_.find(parent_of(node.path), false); }
  std::string make_shadow(const Node& folder) const;
  void make_stand_in(const Node& node, const std::string& place) const;
  void check_removable(const Node& node, bool as_folder) const;
  void hide_real(const Node& node) const;
  void move(const std::string& source, const std::string& target, const Node& to) const;

  const View& view_;
  const Stores& stores_;
};

}  // namespace gradparity::isolation
